/* The sandbox and every test pod: reports what it was given, then waits for argv[1] milliseconds, or for ever.
   At its start and its end it prints the first line of the file that $WATCH names. */
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

extern char **environ;

static void stamp(const char *event) {
    char line[65536];
    struct timespec now;
    FILE *watched = getenv("WATCH") ? fopen(getenv("WATCH"), "r") : NULL;
    if (watched && fgets(line, sizeof line, watched)) printf("watched %s\n", line);
    clock_gettime(CLOCK_REALTIME, &now);
    printf("%s %ld.%09ld\n", event, now.tv_sec, now.tv_nsec);
    fflush(stdout);
}

static void interrupt(int signal) { (void)signal; }

int main(int argc, char **argv) {
    glob_t nodes = {0}, files = {0};
    signal(SIGTERM, interrupt);
    for (char **variable = environ; *variable; variable++) printf("env %s\n", *variable);
    glob("/dev/vfio/*", 0, NULL, &nodes);
    glob("/dev/vfio/devices/*", GLOB_APPEND, NULL, &nodes);
    for (size_t i = 0; i < nodes.gl_pathc; i++) printf("node %s\n", nodes.gl_pathv[i]);
    glob("/var/run/kubernetes.io/dra-device-attributes/*/*/*/*.json", 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char line[4096];
        FILE *file = fopen(files.gl_pathv[i], "r");
        if (file && fgets(line, sizeof line, file)) printf("file %s %s", files.gl_pathv[i], line);
    }
    stamp("started");
    if (argc > 1) usleep(atoi(argv[1]) * 1000);
    else pause();
    stamp("ended");
    return 0;
}
