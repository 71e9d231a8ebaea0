/* The command's strings, output and complaints. */
#pragma once

#include <stdarg.h>
#include <stdlib.h>

/* Prints "shunt: ..." on standard error. */
void complain(const char *pattern, ...) __attribute__((format(printf, 1, 2)));

#define fail(status, ...) (complain(__VA_ARGS__), exit(status))

/* Ends the command if an allocation has failed. */
void *must(void *pointer);

/* A new string. */
char *format(const char *pattern, ...) __attribute__((format(printf, 1, 2)));
char *format_list(const char *pattern, va_list list) __attribute__((format(printf, 1, 0)));

/* For other people's text: control characters, newlines too, become question marks. */
char *format_safely(const char *pattern, va_list list) __attribute__((format(printf, 1, 0)));
void print_safely(const char *pattern, ...) __attribute__((format(printf, 1, 2)));

/* Prints `text` from column `indent`, where the cursor is, in lines that fit 80 columns. */
void print_wrapped(const char *text, int indent);
