#include "proc/audit_code.h"

#include "base/pool.h"

#define TRUSTED_RUN 128 /* random bytes all but never decode this far without junk */
#define LOAD_REACH 32   /* how far before a call amid data its number is looked for */
#define STEPS_MOST 2048

struct node {
    struct instruction is;
    uint32_t at;
    uint32_t traced; /* the registers whose values on entry have been asked for */
    bool targeted;
    bool follows; /* the node before it runs on into it */
};

struct trace {
    struct node *nodes;
    size_t count;
    struct question {
        uint32_t node, number; /* what does this register hold on entry to this node? */
    } questions[STEPS_MOST];
    size_t asked;
    code_report *report;
    void *context;
};

static bool is_call(const struct instruction *is)
{
    return is->step == STEP_SYSTEM_CALL || is->step == STEP_FOREIGN_CALL;
}

static bool goes_on(const struct instruction *is)
{
    return is->step != STEP_JUMP && is->step != STEP_INDIRECT && is->step != STEP_STOP;
}

static bool has_target(const struct instruction *is)
{
    return is->step == STEP_JUMP || is->step == STEP_BRANCH;
}

/* The node that holds a place, which must be within the code. */
static struct node *node_at(const struct trace *trace, size_t place)
{
    size_t low = 0;

    for (size_t high = trace->count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(trace->nodes[middle].at <= place ? &low : &high) = middle;
    }
    return &trace->nodes[low];
}

static void mark_edges(struct trace *trace, size_t size)
{
    struct node *end = trace->nodes + trace->count;

    for (const struct node *node = trace->nodes; node < end; node++)
        if (has_target(&node->is) && node->at + (size_t)node->is.value < size)
            node_at(trace, node->at + (size_t)node->is.value)->targeted = true;
    for (struct node *node = trace->nodes; node + 1 < end; node++)
        node[1].follows = goes_on(&node->is) &&
                          (node->is.step != STEP_PADDING || node->follows || node->targeted);
}

static void ask(struct trace *trace, struct node *node, unsigned number)
{
    if (node->traced & 1u << number)
        return;
    node->traced |= 1u << number;
    if (trace->asked < STEPS_MOST)
        trace->questions[trace->asked++] = (struct question){node - trace->nodes, number};
    else
        trace->report(NUMBER_UNPROVEN, trace->context);
}

static void ask_after(struct trace *trace, struct node *node, unsigned number)
{
    if (node->is.set == number && node->is.source == NO_REGISTER)
        trace->report(node->is.value, trace->context);
    else if (node->is.set == number)
        ask(trace, node, node->is.source);
    else if (node->is.changes & 1u << number)
        trace->report(NUMBER_UNPROVEN, trace->context);
    else
        ask(trace, node, number);
}

/* An indirect jump is taken to reach every block. A block that nothing reaches is an entry. */
static void answer(struct trace *trace, struct question question)
{
    struct node *node = &trace->nodes[question.node];
    bool reached = node->follows;

    if (node->follows)
        ask_after(trace, node - 1, question.number);
    for (size_t i = 0; (node->targeted || !node->follows) && i < trace->count; i++) {
        struct node *from = &trace->nodes[i];
        if (from->is.step == STEP_INDIRECT ||
            (has_target(&from->is) && from->at + (uint32_t)from->is.value == node->at)) {
            ask_after(trace, from, question.number);
            reached = true;
        }
    }
    if (!reached || question.node == 0)
        trace->report(NUMBER_UNPROVEN, trace->context);
}

/* Amid data, instructions' bounds are unknown: a call is one that a load of its number leads to. */
static void trace_amid_data(const struct machine *machine, const uint8_t *code, size_t place,
                            code_report *report, void *context)
{
    for (size_t start = place - min_u64(place, LOAD_REACH); start < place; start++) {
        struct instruction load = machine->decode(code + start), next;
        size_t at = start + load.size;

        if (load.set != machine->number_register || (uint32_t)load.value > 1024)
            continue;
        while (at < place && (next = machine->decode(code + at)).step == STEP_NEXT &&
               next.set != machine->number_register)
            at += next.size;
        bool native = machine->decode(code + place).step == STEP_SYSTEM_CALL;
        if (at == place)
            report(native && load.source == NO_REGISTER ? load.value : NUMBER_UNPROVEN, context);
    }
}

static void trace_number(const struct machine *machine, const uint8_t *code, size_t size,
                         size_t place, struct trace *trace)
{
    trace->nodes = (struct node *)(trace + 1);
    for (uint32_t at = 0; at < size; at += trace->nodes[trace->count++].is.size)
        trace->nodes[trace->count] = (struct node){.is = machine->decode(code + at), .at = at};
    mark_edges(trace, size);
    ask(trace, node_at(trace, place), machine->number_register);
    for (size_t i = 0; i < trace->asked; i++)
        answer(trace, trace->questions[i]);
}

/* Code soon returns or jumps. A table may decode well, and yet do neither. */
static bool leads_somewhere(const struct machine *machine, struct match match)
{
    struct instruction is;

    for (size_t at = match.place; at < min_u64(match.size, match.place + TRUSTED_RUN);
         at += is.size)
        if ((is = machine->decode(match.code + at)).step == STEP_JUNK || !goes_on(&is))
            return is.step != STEP_JUNK;
    return false;
}

void code_trace_call(const struct machine *machine, struct match match, code_report *report,
                     void *context)
{
    const uint8_t *code = match.code;
    size_t size = match.size, place = match.place;

    /* Most matches lie inside another instruction, which takes no memory to see. */
    size_t at = 0, last_junk = 0;
    struct instruction is;
    for (; at + (is = machine->decode(code + at)).size <= place; at += is.size)
        if (is.step == STEP_JUNK)
            last_junk = at + 1;

    size_t room = sizeof(struct trace) + size * sizeof(struct node);
    struct trace *trace;
    if ((last_junk && place - last_junk < TRUSTED_RUN) ||
        (!match.in_function && !leads_somewhere(machine, match))) {
        trace_amid_data(machine, code, place, report, context);
    } else if (!is_call(&is)) {
        return;
    } else if (is.step == STEP_FOREIGN_CALL || !(trace = pages_get(room))) {
        report(NUMBER_UNPROVEN, context);
    } else {
        trace->report = report;
        trace->context = context;
        trace_number(machine, code, size, place, trace);
        pages_put(trace, room);
    }
}
