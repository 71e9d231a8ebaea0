#pragma once

/* Starts the keeper if the settings allow a path that needs one, and puts its ticket in the
 * environment. Ends the command if the keeper cannot do what they ask. */
void keeper_start(void);
