/* `shunt doctor`: what this machine can do, or what is wasting a process's time. */
#pragma once

#include "base/base.h"

/* Both print their findings. This one returns whether the local path works. */
bool doctor_machine(void);
void doctor_process(const char *choice);

/* For doctor_machine(), in a child that has the library: tries a connection over loopback. */
int doctor_trial(void);
