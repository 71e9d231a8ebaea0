/* An intrusive doubly linked list. A zeroed head is empty and a zeroed link is on no list. */
#pragma once

#include "base/base.h"

struct link {
    struct link *next, **back;
};

struct list {
    struct link *first, **end;
};

static inline bool link_listed(const struct link *link)
{
    return link->back != NULL;
}

static inline void list_append(struct list *list, struct link *link)
{
    struct link **end = list->first ? list->end : &list->first;

    *link = (struct link){NULL, end};
    *end = link;
    list->end = &link->next;
}

/* Does nothing if the link is on no list. */
static inline void list_remove(struct list *list, struct link *link)
{
    if (!link->back)
        return;
    *link->back = link->next;
    if (link->next)
        link->next->back = link->back;
    else
        list->end = link->back;
    *link = (struct link){0};
}

/* The body may remove the current entry. */
#define list_each(type, name, list, member)                               \
    for (type *name = LIST_ENTRY_OF((list)->first, type, member), *next_; \
         name && (next_ = LIST_ENTRY_OF(name->member.next, type, member), true); name = next_)

#define LIST_ENTRY_OF(link, type, member) ((link) ? container_of(link, type, member) : NULL)
