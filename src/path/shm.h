/* Memory shared with a peer: sealed memfds, which have no name and go with their last user. */
#pragma once

#include "base/base.h"

/* Returns a descriptor or -errno. The size is sealed, and no page exists yet. */
int shm_create(const char *name, size_t size);

/* The same for memory that only `*pages` can write, whoever gets the descriptor. */
int shm_publish(const char *name, size_t size, void **pages);

/* Maps a memfd of exactly `size` bytes that nobody can shrink; otherwise returns NULL. */
void *shm_map(int fd, size_t size, bool writable);
void shm_unmap(const void *pages, size_t size);

/* Makes the pages exist, so that touching them cannot raise SIGBUS. */
bool shm_populate(void *pages, size_t size);

/* Gives the pages back, for every process. They read as zero afterwards. */
void shm_discard(void *pages, size_t size);
