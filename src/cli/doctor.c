#include "cli/doctor.h"

#include "cli/command.h"
#include "cli/watch/survey.h"

static bool is_trial;

static void take_flag(int key, const char *value)
{
    (void)key, (void)value;
    is_trial = true;
}

static int doctor(int count, char **operands)
{
    const char *choice = survey_choice(count, operands);

    if (is_trial)
        return doctor_trial();
    if (!choice)
        return doctor_machine() ? EXIT_SUCCESS : EXIT_FAILURE;
    doctor_process(choice);
    return EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .operands = "[PID|NAME]",
    .summary = "Say which paths work here, or what is wasting a program's time",
    .flags =
        (const struct flag[]){
            {"trial", 1, NULL,
             "Only promote one connection over loopback, or say why not. Start it with shunt run."},
            {0}},
    .take_flag = take_flag,
    .run = doctor,
};
