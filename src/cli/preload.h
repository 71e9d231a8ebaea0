/* Getting the library into a program. */
#pragma once

/* The path of a file of Shunt's: beside this program in a build tree, or else in the installed
 * library folder. Returns a new string, or NULL if it is in neither. */
char *preload_find(const char *name);

/* Adds libshunt.so to LD_PRELOAD, or ends the command. */
void preload_library(void);

/* Completes "PROGRAM ..." with why the library cannot see its sockets; NULL if it can. */
const char *preload_obstacle(const char *program);
