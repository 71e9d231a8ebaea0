#include "path/local/peer.h"

#include <sys/stat.h>

#include "path/shm.h"
#include "proc/lock.h"

#define BELLS_SIZE (BELL_COUNT * sizeof(struct bell) + sizeof(struct seating))

/* A page that a peer sent, mapped once however many connections use it. */
struct mapping {
    struct link link;
    uint64_t inode;
    size_t size;
    uint32_t users;
    void *pages;
};

/* Our bells for one peer. A process cannot ring, or silence, another's. */
struct belfry {
    struct link link;
    uint64_t life_inode;
    uint32_t uid;
    uint32_t users;
    uint32_t epoch; /* in which `fd` is open */
    int fd;
    struct bell *bells;
    uint64_t taken[BELL_COUNT];
    unsigned populated; /* bells whose memory exists */
    struct job job;
};

/* All under leaf_lock. */
static struct list mappings, belfries;
static struct pool mapping_pool = POOL_OF(struct mapping);
static struct pool belfry_pool = POOL_OF(struct belfry);

static struct mapping *mapping_get(int fd, size_t size, bool writable)
{
    struct mapping *found = NULL;
    struct stat file = {0};

    if (sys(fstat, fd, &file) < 0)
        return NULL;
    /* An inode number says which memfd it is only once shm_map() has shown that it is one. */
    void *pages = shm_map(fd, size, writable);
    if (!pages)
        return NULL;

    lock_take(&leaf_lock);
    list_each (struct mapping, mapping, &mappings, link)
        if (mapping->inode == file.st_ino && mapping->size == size)
            found = mapping;
    if (!found && (found = pool_get(&mapping_pool))) {
        *found = (struct mapping){.inode = file.st_ino, .size = size, .pages = pages};
        list_append(&mappings, &found->link);
        pages = NULL;
    }
    if (found)
        found->users++;
    lock_release(&leaf_lock);
    if (pages)
        shm_unmap(pages, size);
    return found;
}

/* Under leaf_lock. */
static void mapping_put(struct mapping *mapping)
{
    if (!mapping || --mapping->users)
        return;
    list_remove(&mappings, &mapping->link);
    shm_unmap(mapping->pages, mapping->size);
    pool_put(&mapping_pool, mapping);
}

static void belfry_close(struct job *job)
{
    struct belfry *belfry = container_of(job, struct belfry, job);

    sys(close, belfry->fd);
    heap_put(&belfry_pool, belfry);
}

static struct belfry *belfry_make(uint64_t life_inode, uint32_t uid)
{
    struct belfry *belfry = heap_get(&belfry_pool);
    if (!belfry)
        return NULL;

    *belfry = (struct belfry){
        .life_inode = life_inode,
        .uid = uid,
        .users = 1,
        .epoch = rendezvous_epoch,
        .fd = shm_create("shunt-bells", BELLS_SIZE),
        .job.run = belfry_close,
    };
    belfry->bells = shm_map(belfry->fd, BELLS_SIZE, true);
    if (!belfry->bells) {
        belfry_close(&belfry->job);
        return NULL;
    }
    lock_take(&leaf_lock);
    list_append(&belfries, &belfry->link);
    lock_release(&leaf_lock);
    return belfry;
}

bool peer_accept_life(struct peer *peer, int fd, uint32_t uid)
{
    peer->life_mapping = mapping_get(fd, sizeof(struct life), false);
    if (!peer->life_mapping)
        return false;
    peer->life = peer->life_mapping->pages;

    uint64_t inode = peer->life_mapping->inode;
    lock_take(&leaf_lock);
    list_each (struct belfry, belfry, &belfries, link)
        if (belfry->life_inode == inode && belfry->uid == uid && belfry->epoch == rendezvous_epoch)
            peer->belfry = belfry;
    if (peer->belfry)
        peer->belfry->users++;
    lock_release(&leaf_lock);
    if (!peer->belfry)
        peer->belfry = belfry_make(inode, uid);
    return peer->belfry;
}

bool peer_accept_bells(struct peer *peer, int fd)
{
    peer->bells_mapping = mapping_get(fd, BELLS_SIZE, true);
    if (peer->bells_mapping)
        peer->bells = peer->bells_mapping->pages;
    return peer->bells_mapping;
}

int peer_bells_fd(const struct peer *peer)
{
    return peer->belfry->fd;
}

void peer_copy(struct peer *to, const struct peer *from)
{
    lock_take(&leaf_lock);
    *to = *from;
    if (to->life_mapping)
        to->life_mapping->users++;
    if (to->bells_mapping)
        to->bells_mapping->users++;
    if (to->belfry)
        to->belfry->users++;
    lock_release(&leaf_lock);
}

void peer_release(struct peer *peer)
{
    struct belfry *belfry = peer->belfry;

    lock_take(&leaf_lock);
    mapping_put(peer->life_mapping);
    mapping_put(peer->bells_mapping);
    bool last = belfry && !--belfry->users;
    if (last)
        list_remove(&belfries, &belfry->link);
    lock_release(&leaf_lock);
    *peer = (struct peer){0};

    if (!last)
        return;
    shm_unmap(belfry->bells, BELLS_SIZE);
    if (belfry->epoch != rendezvous_epoch || !rendezvous_post(&belfry->job, 0))
        heap_put(&belfry_pool, belfry);
}

int peer_take_slot(struct peer *peer)
{
    struct belfry *belfry = peer->belfry;
    int slot = -1;

    lock_take(&leaf_lock);
    unsigned i = 0;
    while (belfry && i < BELL_COUNT && !~belfry->taken[i])
        i++;
    if (belfry && i < BELL_COUNT &&
        (i < belfry->populated || shm_populate(&belfry->bells[i], sizeof(struct bell)))) {
        int bit = __builtin_ctzll(~belfry->taken[i]);
        belfry->populated = (unsigned)max_u64(belfry->populated, i + 1);
        belfry->taken[i] |= UINT64_C(1) << bit;
        slot = (int)i * 64 + bit;
    }
    lock_release(&leaf_lock);
    return slot;
}

void peer_free_slot(struct peer *peer, int slot)
{
    if (!peer->belfry || slot < 0)
        return;
    lock_take(&leaf_lock);
    peer->belfry->taken[slot / 64] &= ~(UINT64_C(1) << slot % 64);
    lock_release(&leaf_lock);
}

struct bell_pull peer_our_bell(const struct peer *peer, int slot)
{
    return (struct bell_pull){&peer->belfry->bells[slot / 64], UINT64_C(1) << slot % 64};
}
