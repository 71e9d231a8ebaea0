/* Answers `shunt stat`, `off` and `on` for an owner who may not read this process's memory, as
 * under Yama. The request is a message's `op`; the answer is a memfd of struct stats_record. */
#pragma once

/* On the rendezvous thread, as it starts. Failure costs only these answers. */
void answer_start(void);
