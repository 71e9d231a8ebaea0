#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/command.h"

static const struct command *const commands[] = {
    &run_command, &stat_command,   &top_command,   &metrics_command, &off_command,
    &on_command,  &doctor_command, &bench_command, &config_command,
};

static void print_usage(FILE *out)
{
    fputs("Usage: shunt COMMAND [OPTION]...\n"
          "Make the sockets of unmodified programs fast.\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-9s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\nshunt COMMAND --help lists a command's options; shunt --version gives the version.\n",
          out);
}

static int dispatch(int argc, char **argv)
{
    const char *name = argv[0];

    if (!strcmp(name, "--version") || !strcmp(name, "-V"))
        return puts("shunt " SHUNT_VERSION) < 0;
    if (!strcmp(name, "help") && argc > 1)
        return dispatch(2, (char *[]){argv[1], "--help", NULL});
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        const struct command *command = commands[i];
        if (strcmp(name, command->name) != 0)
            continue;
        int first = command_read_flags(command, argc, argv);
        if (first < argc && !*command->operands)
            fail(EXIT_USAGE, "%s takes only options, not \"%s\"", name, argv[first]);
        return command->run(argc - first, argv + first);
    }
    fail(EXIT_USAGE, "\"%s\" is not a command: see shunt --help, or try shunt run -- %s", name,
         name);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout))
        fail(EXIT_FAILURE, "cannot write the output: %s", strerror(errno));
    return status;
}
