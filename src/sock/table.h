/* The descriptor table: which of the program's descriptors are sockets or epoll sets that the
 * library saw being made. Lookups take no lock; files come from pools, so a stale pointer is safe
 * to follow and is checked again under the file's own lock. */
#pragma once

#include "proc/lock.h"

/* Longer than a sweep. Only a process that is stopped takes this long over its part of a retreat.
 */
#define RETREAT_WAIT (2 * SECOND)

/* The program's own values of two TCP options. While a stream is promoted the real socket has
 * TCP_NODELAY and no TCP_CORK, or bytes that take the kernel would wait 40 ms for an
 * acknowledgement that no reply on the lane carries. */
struct shadow {
    bool on, nodelay, cork;
};

/* What the processes that have a file in common, by fork, know of each other. */
struct share {
    uint32_t users; /* processes that have used it since, and not closed it */
    int32_t pid;    /* its owner, which has it promoted, or members of it if it is a set; or 0 */
    int32_t wake_tid;
    bool stranded;        /* it has bytes that the kernel will never get */
    struct shadow shadow; /* the owner's, which another process puts back if the owner is killed */
};

enum file_kind {
    FILE_SOCK = 1,
    FILE_SET,
};

struct file {
    const struct file_ops *ops;
    struct share *share; /* NULL until the process forks */
    struct share_block *share_block;
    uint32_t descriptors;
    uint32_t epoch; /* unless it is stats.generation, a fork has come since it was last used */
    uint8_t kind;   /* enum file_kind */
    bool counted;   /* in share->users */
};

struct file_ops {
    /* Under table_lock, before fork. Returns whether the file counts as in use. */
    bool (*before_fork)(struct file *file);
    /* With no lock, while `fd` is still open; it may wait. */
    void (*before_close)(struct file *file, int fd);
    /* Under table_lock, once `fd` has left the table; `open` if it still names the file. Frees the
     * file with its last descriptor. */
    void (*closed)(struct file *file, int fd, bool open);
    /* With no lock: code that we cannot see gets the file. `cause` is an enum reason. */
    void (*hand_over)(struct file *file, int fd, int cause);
};

/* Guards the table and every change to a file's structure. */
extern struct lock table_lock;

#define TABLE_LEAF 1024
#define TABLE_SIZE (TABLE_LEAF * TABLE_LEAF)

extern struct file *table_first[TABLE_LEAF];
extern struct file **table_leaves[TABLE_LEAF];

/* One more than the highest descriptor ever entered. */
extern int table_end;

static ALWAYS_INLINE struct file *table_get(int fd)
{
    if (likely((unsigned)fd < TABLE_LEAF))
        return load_acquire(&table_first[fd]);
    if ((unsigned)fd >= TABLE_SIZE)
        return NULL;
    struct file **leaf = load_acquire(&table_leaves[fd / TABLE_LEAF]);
    return leaf ? load_acquire(&leaf[fd % TABLE_LEAF]) : NULL;
}

/* Under table_lock. The slot is empty. */
bool table_put(int fd, struct file *file);

/* Under table_lock: a descriptor of the file, or -1. */
int table_descriptor_of(const struct file *file);

/* Under table_lock, in sock/fork.c. This process starts, or stops for good, to use the file. */
void share_join(struct file *file);
void share_leave(struct file *file);

static inline bool file_is_shared(const struct file *file)
{
    return file->share && load_acquire(&file->share->users) > 1;
}

/* Tells the other processes whom to ask for a retreat. Do so before looking for other users. */
void share_own(struct file *file);
void share_disown(struct file *file);

/* With no lock, after share_join(): has any owner retreat. `share` may be NULL. */
void share_await_owner(const struct share *share);

/* Makes fork() look after the table. */
void share_watch_forks(void);

/* The same for a fork that runs no handlers. */
void share_before_fork(void);
void share_after_fork(bool in_child);

/* `fd` is about to be closed or replaced. */
void table_close(int fd);
void table_close_range(unsigned first, unsigned last);

/* process_is_self(), mostly without its system call: every connection pays for this twice. */
bool table_is_ours(void);

/* The kernel has just given out `fd`, so any entry for it was closed behind our back. */
void table_forget(int fd);

/* `copy` has just been made from `fd`. */
void table_dup(int fd, int copy);

void table_hand_over(int fd, int cause);

/* Hands over every file that survives exec, or with `all` every file. */
void table_hand_over_all(bool all);
