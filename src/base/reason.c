#include "base/reason.h"

const struct reason_text reason_texts[REASON_COUNT] = {
#define X(id, name, cause, remedy) {name, cause, remedy},
    REASONS(X)
#undef X
};
