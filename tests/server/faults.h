/* faults.h: failing allocations and file operations, through the linker's --wrap, and a model of
 * what a power cut leaves. In a program that has these, fsync only tells the model. */
#ifndef PSD_TESTS_SERVER_FAULTS_H
#define PSD_TESTS_SERVER_FAULTS_H

#include <stdbool.h>

typedef enum fault_kind { FAULT_NONE, FAULT_MEMORY, FAULT_FILE } fault_kind;

/* Fails the nth call of that kind, from 1, on any thread; with `lasting`, all later ones too. */
void fault_arm(fault_kind kind, unsigned nth, bool lasting);

/* Returns whether it fired. */
bool fault_disarm(void);

/* While they are held, writes to files wait. */
void fault_hold_writes(bool held);

/* Forgets all syncs; and counts a folder, with its files, as synced. */
void power_reset(void);
void power_trust(const char *folder);

/* Takes each file back to its last sync and, unless `names_survive`, the folder too. */
void power_cut(const char *folder, bool names_survive);

#endif
