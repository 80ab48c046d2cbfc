/* Stands in for libnvfm, with its layouts and version words. It behaves as the files beside the socket say:
 * "active" keeps the active partitions, "vfs" and "resumed" record arguments, and a file named after a function
 * holds what its next calls return: a code each, 1000 to hang, 1001 to crash, or 2000 + n to act and then return -n. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef uint32_t u32;
typedef struct { u32 version; char address[256]; u32 timeout_ms, is_socket; } ConnectV1;
typedef struct { ConnectV1 v1; u32 address_type; } ConnectV2;
typedef struct { u32 module; char uuid[80], bus_id[32]; u32 links, most_links, rate; } Gpu;
typedef struct { u32 id, active, count; Gpu gpus[16]; } Partition;
typedef struct { u32 version, count, most; Partition partitions[64]; } PartitionList;
typedef struct { u32 version, count, ids[64]; } ActivatedList;
typedef struct { u32 domain, bus, device, function; } PciDevice;

_Static_assert(sizeof(ConnectV1) == 268 && sizeof(ConnectV2) == 272, "ConnectParams");
_Static_assert(sizeof(Gpu) == 128 && sizeof(Partition) == 2060 && sizeof(PartitionList) == 131852, "PartitionList");
_Static_assert(sizeof(ActivatedList) == 264 && sizeof(PciDevice) == 16, "ActivatedList, PciDevice");

/* Neither board's table, so that a client with a table of its own is found out. Bit n is module n + 1. */
static const struct { u32 id, modules; } TABLE[] = {{0, 0x0f}, {40, 0x09}, {41, 0x06}, {7, 0x01}, {63, 0xff00}};
enum { COUNT = sizeof TABLE / sizeof *TABLE };
static void *const HANDLE = (void *)0x1234567800abcdefULL; /* does not fit an int */
static char folder[256];
static int initialised;

static FILE *file(const char *name, const char *mode) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, mode);
}

static int scripted(const char *function) {
    char rest[256] = "";
    int code = 0;
    FILE *script = file(function, "r");
    if (!script) return 0;
    if (fscanf(script, "%d %255[^\n]", &code, rest) < 1) code = 0;
    fclose(script);
    script = file(function, "w");
    fputs(rest, script);
    fclose(script);
    if (code == 1000) pause();
    if (code == 1001) abort();
    return code;
}

static u32 active(void) {
    u32 bits = 0;
    FILE *stored = file("active", "r");
    if (stored && fscanf(stored, "%u", &bits) < 1) bits = 0;
    if (stored) fclose(stored);
    return bits;
}

static int change(const char *function, void *handle, u32 id, int on) {
    int code = scripted(function), index = 0;
    u32 bits = active();
    if (handle != HANDLE) return -9;
    if (code < 0) return code;
    while (index < COUNT && TABLE[index].id != id) index++;
    if (index == COUNT) return -1;
    if ((int)(bits >> index & 1) == on) return on ? -7 : -4;
    for (int other = 0; on && other < COUNT; other++)
        if (bits >> other & 1 && TABLE[other].modules & TABLE[index].modules) return -24;
    FILE *stored = file("active", "w");
    fprintf(stored, "%u", bits ^ 1u << index);
    fclose(stored);
    return code ? 2000 - code : 0;
}

int fmLibInit(void) { return initialised++ ? -7 : 0; }
int fmLibShutdown(void) { return initialised-- ? 0 : -4; }
int fmDisconnect(void *handle) { return handle == HANDLE ? 0 : -1; }

int fmConnect(ConnectV2 *params, void **handle) {
    if (!initialised) return -4;
    if (params->v1.version != 0x0100010C && params->v1.version != 0x02000110) return -6;
    if (params->v1.version == 0x02000110 && params->address_type != 2) return -1;
    if (params->v1.is_socket != 1 || !params->v1.timeout_ms || access(params->v1.address, F_OK)) return -9;
    strcpy(folder, params->v1.address);
    *strrchr(folder, '/') = 0;
    if (params->v1.version == 0x02000110 && file("only-v1", "r")) return -6;
    puts("Connected to Fabric Manager");
    fflush(stdout);
    *handle = HANDLE;
    return scripted(__func__);
}

int fmGetSupportedFabricPartitions(void *handle, PartitionList *list) {
    int code = scripted(__func__);
    if (handle != HANDLE) return -9;
    if (list->version != 0x0102030C) return -6;
    if (code) return code;
    list->count = COUNT;
    list->most = 64;
    for (int index = 0; index < COUNT; index++) {
        Partition *partition = &list->partitions[index];
        partition->id = TABLE[index].id;
        partition->active = active() >> index & 1;
        for (u32 module = 1; module <= 16; module++)
            if (TABLE[index].modules >> (module - 1) & 1)
                partition->gpus[partition->count++] = (Gpu){module, "", "00000000:00:00.0", 18, 18, 25781};
    }
    return 0;
}

int fmActivateFabricPartition(void *handle, u32 id) { return change(__func__, handle, id, 1); }
int fmDeactivateFabricPartition(void *handle, u32 id) { return change(__func__, handle, id, 0); }

int fmActivateFabricPartitionWithVFs(void *handle, u32 id, PciDevice *vfs, u32 count) {
    FILE *seen = file("vfs", "w");
    for (u32 i = 0; i < count; i++) fprintf(seen, "%x %x %x %x\n", vfs[i].domain, vfs[i].bus, vfs[i].device, vfs[i].function);
    fclose(seen);
    return change(__func__, handle, id, 1);
}

int fmSetActivatedFabricPartitions(void *handle, ActivatedList *list) {
    if (handle != HANDLE) return -9;
    if (list->version != 0x01000108) return -6;
    FILE *seen = file("resumed", "w");
    fprintf(seen, "%u:", list->count);
    for (u32 i = 0; i < list->count; i++) fprintf(seen, " %u", list->ids[i]);
    fclose(seen);
    return scripted(__func__);
}
