/* Which processors this process may use, and how much of them. toolchain/cores.py is its twin. */
#ifndef SOT_CORES_H
#define SOT_CORES_H

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __linux__

#include <dlfcn.h>
#include <link.h>

/* Before glibc 2.34 these lie in libdl, which a program without OpenMP need not have. */
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlclose

#ifndef SOT_ROOT /* Tests have cgroups of their own. */
#define SOT_ROOT ""
#endif

/* Reads up to two numbers from a file, and returns how many it found. */
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    const int count = second ? fscanf(file, "%ld %ld", first, second) : fscanf(file, "%ld", first);
    fclose(file);
    return count;
}

/* The least quota of a cgroup and those above it. The first `top` characters name the root. */
static int quota_from(char *folder, size_t top, int least) {
    for (;;) {
        long quota = 0, period = 0;
        if (read_numbers(folder, "cpu.max", &quota, &period) != 2) {
            read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
            read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
        }
        if (quota > 0 && period > 0 && (quota - 1) / period < least)
            least = (int)((quota - 1) / period + 1);
        char *slash = strrchr(folder + top, '/');
        if (!slash) return least;
        *slash = 0;
    }
}

/* In whole cores; INT_MAX without one. */
static int cpu_quota(void) {
    int least = INT_MAX;
    FILE *groups = fopen(SOT_ROOT "/proc/self/cgroup", "re");
    if (!groups) return least;
    for (char line[PATH_MAX / 2], folder[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : 0;
        if (!path) continue;
        const int is_unified = path == controllers;
        *path++ = 0, path[strcspn(path, "\n")] = 0;
        int has_cpu = is_unified;
        for (char *name; (name = strsep(&controllers, ","));) has_cpu |= !strcmp(name, "cpu");
        if (!has_cpu) continue;
        const char *top = is_unified ? SOT_ROOT "/sys/fs/cgroup" : SOT_ROOT "/sys/fs/cgroup/cpu";
        snprintf(folder, sizeof folder, "%s%s", top, path);
        least = quota_from(folder, strlen(top), least);
    }
    fclose(groups);
    return least;
}

typedef struct {
    int count;
    const char *paths[8];
} openmp_runtimes;

static int note_openmp_runtime(struct dl_phdr_info *library, size_t size, void *context) {
    openmp_runtimes *found = context;
    const char *path = library->dlpi_name;
    if (strstr(path, "/libgomp") || strstr(path, "/libiomp") || strstr(path, "/libomp"))
        found->paths[found->count++] = path;
    return found->count == sizeof found->paths / sizeof *found->paths;
}

static void add_places(cpu_set_t *cpus, const char *runtime) {
    void *openmp = dlopen(runtime, RTLD_LAZY | RTLD_NOLOAD);
    if (!openmp) return;
    int (*places)(void) = (int (*)(void))dlsym(openmp, "omp_get_num_places");
    int (*size)(int) = (int (*)(int))dlsym(openmp, "omp_get_place_num_procs");
    void (*list)(int, int *) = (void (*)(int, int *))dlsym(openmp, "omp_get_place_proc_ids");
    for (int place = 0, ids[CPU_SETSIZE]; places && size && list && place < places(); place++) {
        if (size(place) > CPU_SETSIZE) continue;
        list(place, ids);
        for (int i = 0; i < size(place); i++) CPU_SET(ids[i], cpus);
    }
    dlclose(openmp);
}

/* Told to bind its threads, OpenMP pins the caller to one of its places. The rest are ours too. */
static cpu_set_t allowed_cpus(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    sched_getaffinity(0, sizeof cpus, &cpus);
    if (dlopen && (getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("KMP_AFFINITY") ||
                   getenv("GOMP_CPU_AFFINITY"))) {
        openmp_runtimes found = {0};
        dl_iterate_phdr(note_openmp_runtime, &found);
        for (int i = 0; i < found.count; i++) add_places(&cpus, found.paths[i]);
    }
    return cpus;
}

static int cpu_count(void) {
    const cpu_set_t cpus = allowed_cpus();
    return CPU_COUNT(&cpus) ? CPU_COUNT(&cpus) : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

#else

static int cpu_quota(void) { return INT_MAX; }
static int cpu_count(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }

#endif

#endif
