/* Stands in for libnvidia-ml.so.1, and for the one call of libcuda.so.1 that the agent makes.
 *
 * A GPU is a file in the folder $STAND_IN_GPUS, named by its UUID. device_stand_ins.py writes it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, TIMEOUT = 10, XID_EVENTS = 8 };

typedef struct { unsigned utilisation, status, hangs; unsigned long long throttles, ecc_errors; } State;
typedef struct { const char* device; FILE* xids; } EventSet;
typedef struct { const char* device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;

static FILE* open_file(const char* device, const char* suffix, const char* mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s%s", getenv("STAND_IN_GPUS"), device, suffix);
  return fopen(path, mode);
}

static State state_of(const char* device) {
  for (;; usleep(10000)) {
    State s = {0};
    FILE* file = open_file(device, "", "r");
    fscanf(file, "%u %llu %llu %u %u", &s.utilisation, &s.throttles, &s.ecc_errors, &s.status, &s.hangs);
    fclose(file);
    if (!s.hangs) return s;
  }
}

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char* uuid, const char** device) {
  FILE* file = open_file(uuid, "", "r");
  if (!file) return NOT_FOUND;
  fclose(file);
  *device = strdup(uuid);
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(const char* device, unsigned* gpu_and_memory) {
  State s = state_of(device);
  gpu_and_memory[0] = s.utilisation;
  gpu_and_memory[1] = 1;
  return s.status;
}

int nvmlDeviceGetCurrentClocksEventReasons(const char* device, unsigned long long* reasons) {
  State s = state_of(device);
  *reasons = s.throttles;
  return s.status;
}

int nvmlDeviceGetTotalEccErrors(const char* device, int is_uncorrected, int is_for_all_time, unsigned long long* count) {
  State s = state_of(device);
  *count = is_uncorrected && !is_for_all_time ? s.ecc_errors : 999;
  return s.status;
}

int nvmlEventSetCreate(EventSet** set) { *set = calloc(1, sizeof **set); return SUCCESS; }

/* As with the driver, only the events that come after this are delivered. */
int nvmlDeviceRegisterEvents(const char* device, unsigned long long types, EventSet* set) {
  if (types != XID_EVENTS) return INVALID_ARGUMENT;
  set->device = device;
  set->xids = open_file(device, ".xids", "a+");
  fseek(set->xids, 0, SEEK_END);
  fclose(open_file(device, ".watched", "w"));
  return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned timeout_ms) {
  *event = (Event){set->device, XID_EVENTS, 0, -1, -1};
  clearerr(set->xids);
  return fscanf(set->xids, "%llu", &event->data) == 1 ? SUCCESS : TIMEOUT;
}

int contexts; /* A bit for each device on which the job has one. */

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *is_active = contexts >> device & 1;
  return SUCCESS;
}
