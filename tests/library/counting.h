/* counting.h: a job in which every row holds the number of the last step, so that any mixture of
 * steps shows. Its rows lie in all three tiers. */
#ifndef PSD_TESTS_LIBRARY_COUNTING_H
#define PSD_TESTS_LIBRARY_COUNTING_H

#include "tests/library/harness.h"

enum { KEYS = 600, PART = KEYS / 6 };

/* Opens the table "t". */
test_table counting_table(psd_client *client);

/* Adds 1 to every row, and ends the step with its number as the state. */
int try_count_step(test_table table, uint64_t step);
void count_step(test_table table, uint64_t step);

void expect_step(test_table table, uint64_t wanted);

#endif
