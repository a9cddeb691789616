/* A stand-in for libnvidia-ml.so.1 with one GPU. Every call reads "key value" lines from the file in FAKE_NVML, or
 * else $RELIGHT_SYSFS/fake-nvml. With no file there is no driver, and a key that is missing is not supported. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_DRIVER = 9, LOST = 15 };

static int lookup(const char *key, unsigned long long *value) {
  char path[4096], name[64];
  const char *file = getenv("FAKE_NVML"), *sysfs = getenv("RELIGHT_SYSFS");
  snprintf(path, sizeof path, file ? "%s" : "%s/fake-nvml", file ? file : sysfs ? sysfs : "");
  FILE *stream = fopen(path, "r");
  if (!stream) return NO_DRIVER;
  int result = NOT_SUPPORTED;
  unsigned long long number;
  while (fscanf(stream, "%63s %llu", name, &number) == 2)
    if (!strcmp(name, key)) *value = number, result = OK;
  fclose(stream);
  return result;
}

static int is_set(const char *key) {
  unsigned long long value = 0;
  lookup(key, &value);
  return value != 0;
}

static int wide(const char *key, unsigned long long *value) {
  while (is_set("hang")) usleep(10000);
  return is_set("lost") ? LOST : lookup(key, value);
}

static int narrow(const char *key, unsigned *value) {
  unsigned long long number = 0;
  int result = wide(key, &number);
  *value = number;
  return result;
}

int nvmlInitWithFlags(unsigned flags) { return lookup("", NULL) == NO_DRIVER ? NO_DRIVER : OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = !is_set("absent"), nvmlInitWithFlags(0); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { return *gpu = (void *)1, is_set("lost") ? LOST : OK; }
int nvmlDeviceGetName(void *gpu, char *name, unsigned size) {
  snprintf(name, size, is_set("gb10") ? "NVIDIA GB10" : "NVIDIA H100 80GB HBM3");
  return OK;
}
int nvmlDeviceGetPciInfo_v3(void *gpu, struct { char legacy[16]; unsigned domain, bus, device; } *info) {
  return info->domain = 15, info->bus = 1, info->device = 0, OK;
}
int nvmlDeviceGetUtilizationRates(void *gpu, unsigned *rates) { return narrow("utilization", rates); }
int nvmlDeviceGetPowerUsage(void *gpu, unsigned *value) { return narrow("milliwatts", value); }
int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *value) { return narrow("temperature", value); }
int nvmlDeviceGetClockInfo(void *gpu, int clock, unsigned *value) { return narrow("clock", value); }
int nvmlDeviceGetMaxClockInfo(void *gpu, int clock, unsigned *value) { return narrow("max_clock", value); }
int nvmlDeviceGetCurrentClocksEventReasons(void *gpu, unsigned long long *value) { return wide("reasons", value); }
int nvmlDeviceGetTotalEccErrors(void *gpu, int uncorrected, int aggregate, unsigned long long *value) {
  return wide(uncorrected ? "ecc_uncorrectable" : "ecc_corrected", value);
}
int nvmlDeviceGetRemappedRows(void *gpu, unsigned *corrected, unsigned *rows, unsigned *pending, unsigned *failed) {
  *corrected = 0, *pending = is_set("remap_pending"), *failed = is_set("remap_failed");
  return narrow("remapped_rows", rows);
}
