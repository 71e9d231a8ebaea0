/* `shunt top`: a row for each socket, in as many columns as the terminal has room for. */
#define NCURSES_WIDECHAR 1
#include <curses.h>
#include <langinfo.h>
#include <locale.h>
#include <unistd.h>
#include <wchar.h>

#include "base/clock.h"
#include "base/reason.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/watch/words.h"
#include "shunt.h"

#define FIRST_ROW 3
#define FOOTER_ROWS 3
#define HISTORY_LEAST 8

enum column_id {
    PID,
    PROGRAM,
    FD,
    PROTO,
    LOCAL,
    PEER,
    PATH,
    FAST,
    RECEIVED,
    SENT,
    MESSAGES,
    DROPS,
    QUEUE,
    COLUMN_COUNT,
};

static const struct column {
    const char *title;
    bool is_number; /* stands on the right, and sorts from the largest down */
    int rank;       /* a narrow terminal keeps the lowest */
} columns[COLUMN_COUNT] = {
    [PID] = {"PID", true, 3},         [PROGRAM] = {"PROGRAM", false, 0},
    [FD] = {"FD", true, 6},           [PROTO] = {"PROTO", false, 10},
    [LOCAL] = {"LOCAL", false, 4},    [PEER] = {"PEER", false, 9},
    [PATH] = {"PATH", false, 1},      [FAST] = {"FAST%", true, 5},
    [RECEIVED] = {"IN B/S", true, 7}, [SENT] = {"OUT B/S", true, 8},
    [MESSAGES] = {"MSG/S", true, 2},  [DROPS] = {"DROP/S", true, 11},
    [QUEUE] = {"QUEUE", true, 12},
};

struct row {
    const struct process_reading *process;
    const struct socket_reading *socket;
};

struct cell {
    struct words words;
    double number;
};

static struct {
    uint64_t interval;
    int sort; /* enum column_id */
    bool reversed;
    struct survey changes;
    struct row *rows;
    size_t count;
    long cursor, scrolled;
    int widths[COLUMN_COUNT]; /* 0 hides a column */
} top = {.interval = SECOND, .sort = MESSAGES};

static struct cell text_cell(const char *text)
{
    struct cell cell = {0};

    snprintf(cell.words.text, sizeof cell.words, "%s", text);
    log_defuse(cell.words.text, strlen(cell.words.text));
    return cell;
}

static struct cell exact_cell(double number)
{
    struct cell cell = {.number = number};

    snprintf(cell.words.text, sizeof cell.words, "%.0f", number);
    return cell;
}

static struct cell rate_cell(uint64_t count)
{
    double rate = (double)count / top.changes.seconds;
    return (struct cell){short_words(rate), rate};
}

static struct cell cell_of(const struct row *row, int column)
{
    const struct stats_socket *its = &row->socket->stats;
    struct stats_count in = stats_total(&its->received), out = stats_total(&its->sent);
    uint64_t queue = (uint64_t)its->queue_now + row->socket->unread;

    switch (column) {
    case PID:
        return exact_cell(row->process->pid);
    case PROGRAM:
        return text_cell(row->process->name);
    case FD:
        return exact_cell(its->fd);
    case PROTO:
        return text_cell(protocol_name(row->socket));
    case LOCAL:
        return text_cell(address_words(&its->local).text);
    case PEER:
        return text_cell(address_words(&its->peer).text);
    case PATH:
        return text_cell(path_name(its->path));
    case FAST:
        return in.bytes + out.bytes
                   ? exact_cell(100.0 * (double)(its->received.fast.bytes + its->sent.fast.bytes) /
                                (double)(in.bytes + out.bytes))
                   : (struct cell){{"-"}, -1};
    case RECEIVED:
        return rate_cell(in.bytes);
    case SENT:
        return rate_cell(out.bytes);
    case MESSAGES:
        return rate_cell(in.messages + out.messages);
    case DROPS:
        return rate_cell(its->drops);
    default:
        return (struct cell){short_words((double)queue), (double)queue};
    }
}

static int by_column(const void *first, const void *second)
{
    const struct row *a = first, *b = second;
    struct cell x = cell_of(a, top.sort), y = cell_of(b, top.sort);
    int order = columns[top.sort].is_number ? (x.number < y.number) - (x.number > y.number)
                                            : strverscmp(x.words.text, y.words.text);

    if (order)
        return top.reversed ? -order : order;
    return a->process != b->process ? a->process->pid - b->process->pid
                                    : (int)(a->socket - b->socket);
}

static int width_of(const char *text)
{
    wchar_t wide[sizeof(struct words)];
    size_t count = mbstowcs(wide, text, COUNT_OF(wide));
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);
    return width < 0 ? (int)strlen(text) : width;
}

/* Returns the room that is left for the history. The sorted column is always shown. */
static int lay_out(long shown)
{
    int room = COLS - (COLS >= 50 ? HISTORY_LEAST : 0);

    memset(top.widths, 0, sizeof top.widths);
    for (int rank = -1; rank < COLUMN_COUNT; rank++)
        for (int column = 0; column < COLUMN_COUNT; column++) {
            if ((column == top.sort ? -1 : columns[column].rank) != rank)
                continue;
            int width = width_of(columns[column].title);
            for (long i = 0; i < shown; i++)
                width = (int)max_u64(
                    (uint64_t)width,
                    (uint64_t)width_of(cell_of(&top.rows[top.scrolled + i], column).words.text));
            if (width + 2 <= room) {
                top.widths[column] = width;
                room -= width + 2;
            }
        }
    return (int)min_u64((uint64_t)room + (COLS >= 50 ? HISTORY_LEAST : 0), HISTORY_LENGTH);
}

/* A NULL row is the titles. Returns the next free place in the line. */
static int draw_cells(int line, const struct row *row)
{
    int x = 0;

    for (int column = 0; column < COLUMN_COUNT; column++) {
        if (!top.widths[column])
            continue;
        struct cell cell = row ? cell_of(row, column) : text_cell(columns[column].title);
        attr_t look = !row && column == top.sort ? A_BOLD | A_UNDERLINE
                      : row && column == PATH
                          ? COLOR_PAIR(1 + (row->socket->stats.path == SHUNT_PATH_KERNEL))
                          : 0;
        attron(look);
        mvaddstr(
            line,
            x + (columns[column].is_number ? top.widths[column] - width_of(cell.words.text) : 0),
            cell.words.text);
        attroff(look);
        x += top.widths[column] + 2;
    }
    return x;
}

/* Each graph is scaled to its own peak. */
static void draw_history(const float *history, int width)
{
    const wchar_t *bars = strcmp(nl_langinfo(CODESET), "UTF-8") == 0 ? L" ▁▂▃▄▅▆▇█" : L" _.-=+*%#";
    const float *shown = history + HISTORY_LENGTH - width;
    float peak = 0;

    for (int i = 0; i < width; i++)
        peak = shown[i] > peak ? shown[i] : peak;
    for (int i = 0; i < width; i++)
        addnwstr(&bars[shown[i] > 0 ? 1 + (int)(shown[i] / peak * 7.49f) : 0], 1);
}

static __attribute__((format(printf, 2, 3))) void draw_line(int line, const char *pattern, ...)
{
    va_list list;
    va_start(list, pattern);
    char *text = format_list(pattern, list);
    va_end(list);
    mvaddnstr(line, 0, text, COLS);
    free(text);
}

static void draw_summary(void)
{
    struct stats_direction all = {0};
    size_t fast = 0;

    each_process (process, &top.changes) {
        stats_add(&all, &process->sent);
        stats_add(&all, &process->received);
        each_socket (socket, process)
            fast += socket->stats.path != SHUNT_PATH_KERNEL;
    }
    draw_line(0, "%zu of %zu sockets fast, in %zu process%s", fast, top.count, top.changes.count,
              top.changes.count == 1 ? "" : "es");
    draw_line(1, "fast %s msg/s %sB/s, kernel %s msg/s %sB/s",
              rate_cell(all.fast.messages).words.text, rate_cell(all.fast.bytes).words.text,
              rate_cell(all.kernel.messages).words.text, rate_cell(all.kernel.bytes).words.text);
}

static void draw_footer(void)
{
    const struct socket_reading *socket = top.count ? top.rows[top.cursor].socket : NULL;

    if (!socket) {
        draw_line(FIRST_ROW, "No socket under Shunt: start a program with shunt run.");
    } else if (socket->stats.reason != REASON_NONE) {
        draw_line(LINES - 3, "On the kernel: %s", reason_texts[socket->stats.reason].cause);
        draw_line(LINES - 2, "To change that: %s", reason_texts[socket->stats.reason].remedy);
    } else {
        draw_line(LINES - 2, "%s %s to %s", protocol_name(socket),
                  address_words(&socket->stats.local).text,
                  address_words(&socket->stats.peer).text);
    }
    attron(A_DIM);
    draw_line(LINES - 1, "q quit  </> sort  r reverse  up/down choose");
    attroff(A_DIM);
}

static long clamp(long value, long least, long most)
{
    return value > most ? (most > least ? most : least) : value < least ? least : value;
}

static void draw(void)
{
    long shown = clamp(LINES - FIRST_ROW - FOOTER_ROWS, 0, (long)top.count);

    top.cursor = clamp(top.cursor, 0, (long)top.count - 1);
    top.scrolled =
        clamp(clamp(top.scrolled, top.cursor - shown + 1, top.cursor), 0, (long)top.count - shown);
    int history = lay_out(shown);

    erase();
    draw_summary();
    attron(A_REVERSE);
    mvhline(FIRST_ROW - 1, 0, ' ' | A_REVERSE, COLS);
    int x = draw_cells(FIRST_ROW - 1, NULL);
    if (history >= HISTORY_LEAST)
        mvaddstr(FIRST_ROW - 1, x, "HISTORY");
    attroff(A_REVERSE);
    for (long i = 0; i < shown; i++) {
        const struct row *row = &top.rows[top.scrolled + i];
        int line = FIRST_ROW + (int)i;
        move(line, draw_cells(line, row));
        if (history >= HISTORY_LEAST)
            draw_history(row->socket->history, history);
        if (top.scrolled + i == top.cursor)
            mvchgat(line, 0, x, A_BOLD | A_REVERSE, 0, NULL);
    }
    draw_footer();
    refresh();
}

static void update(const char *choice, struct survey *last)
{
    struct survey now = survey_take(choice, STATS_READ);

    survey_free(&top.changes);
    top.changes = survey_changes(last, &now);
    survey_free(last);
    *last = now;
    top.count = 0;
    each_process (process, &top.changes)
        each_socket (socket, process)
            *append(top.rows, top.count) = (struct row){process, socket};
    sort(top.rows, top.count, by_column);
}

static void take_key(int key)
{
    int step = (key == '>' || key == 's' || key == KEY_RIGHT) - (key == '<' || key == KEY_LEFT);
    int page = LINES - FIRST_ROW - FOOTER_ROWS;

    top.cursor += (key == KEY_DOWN || key == 'j') - (key == KEY_UP || key == 'k');
    top.cursor += page * ((key == KEY_NPAGE) - (key == KEY_PPAGE));
    top.sort = (top.sort + COLUMN_COUNT + step) % COLUMN_COUNT;
    top.reversed ^= key == 'r';
    if (step || key == 'r')
        sort(top.rows, top.count, by_column);
}

static void open_screen(void)
{
    setlocale(LC_CTYPE, "");
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        fail(EXIT_FAILURE, "top needs a terminal: shunt stat -d deltas prints to a file or pipe");
    if (!newterm(NULL, stdout, stdin))
        fail(EXIT_FAILURE, "the terminal's type is unknown: set TERM");
    cbreak();
    noecho();
    keypad(stdscr, true);
    curs_set(0);
    if (!getenv("NO_COLOR") && start_color() == OK && use_default_colors() == OK) {
        init_pair(1, COLOR_GREEN, -1);
        init_pair(2, COLOR_YELLOW, -1);
    }
}

static int top_main(int count, char **operands)
{
    const char *choice = survey_choice(count, operands);
    struct survey last = survey_begin(choice, STATS_READ);

    open_screen();
    napms(100);
    update(choice, &last);

    /* A terminal that has gone away gives no key, at once and for ever. */
    for (int key = ERR; key != 'q' && isatty(STDIN_FILENO); key = getch()) {
        take_key(key);
        if (clock_now() >= last.time + top.interval)
            update(choice, &last);
        draw();
        timeout((int)(clamp((long)(last.time + top.interval - clock_now()), 0, INT64_MAX) /
                      (long)MILLISECOND) +
                1);
    }
    endwin();
    survey_free(&last);
    return EXIT_SUCCESS;
}

static void take_flag(int key, const char *value)
{
    if (key == 'i') {
        top.interval = interval_flag(value);
        return;
    }
    for (top.sort = 0; !text_is(text_of(value), columns[top.sort].title);)
        if (++top.sort == COLUMN_COUNT)
            refuse_flag("sort", value, "a column's title, such as pid, path or msg/s");
}

const struct command top_command = {
    .name = "top",
    .operands = "[PID|NAME]",
    .summary = "Watch the sockets live, with rates and history",
    .flags =
        (const struct flag[]){{"interval", 'i', "SECONDS", "Refresh this often, not each second."},
                              {"sort", 's', "COLUMN", "Sort by the column with this title."},
                              {0}},
    .take_flag = take_flag,
    .run = top_main,
};
