#include "base/interfaces.h"

int interfaces_parse(struct text list, struct interface_choice out[INTERFACES_MAX])
{
    int count = 0;

    for (; list.at; count++) {
        struct text mode = text_cut(&list, ',');
        struct text name = text_trim(text_cut(&mode, ':'));
        int kind = mode.at ? text_find(text_trim(mode), "shared dedicated") : 0;

        if (count == INTERFACES_MAX || kind < 0 || name.size == 0 ||
            !text_copy(name, out[count].name, sizeof out->name))
            return -1;
        out[count].dedicated = kind;
        for (int earlier = 0; earlier < count; earlier++)
            if (strcmp(out[earlier].name, out[count].name) == 0)
                return -1;
    }
    return count;
}
