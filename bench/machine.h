/* machine.h: the rates that the hardware allows, in bytes a second. Each is measured once. */
#ifndef PSD_BENCH_MACHINE_H
#define PSD_BENCH_MACHINE_H

#include "bench/common.h"

/* Read plus written, in a copy within the client's device. */
double device_memory_rate(psd_client *client);

/* Each way between host and device, with both ways at once. */
double device_link_rate(psd_client *client);

/* Over four loopback TCP connections together. */
double loopback_rate(void);

#endif
