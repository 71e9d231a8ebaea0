/* The ways that `shunt stat` shows a survey. */
#pragma once

#include "cli/watch/survey.h"

/* Numbered as vma_stats numbers them. */
enum view {
    VIEW_BASIC = 1,
    VIEW_EXTRA,
    VIEW_FULL,
    VIEW_MULTICAST,
    VIEW_NETSTAT,
};

void view_text(const struct survey *survey, enum view view);

/* One line, which has everything. */
void view_json(const struct survey *survey);
