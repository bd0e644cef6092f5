/* A Vulkan driver with no devices. At the step that STEP names it does FAULT, which hangs or crashes. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void (*Function)(void);

static void reach(const char *step) {
    while (strcmp(step, STEP) == 0) FAULT;
}

__attribute__((constructor)) static void load(void) { reach("load"); }

static int32_t create_instance(const void *info, const void *allocator, void **instance) {
    reach("instance");
    *instance = calloc(1, 64);
    return 0;
}

static int32_t list_extensions(const char *layer, uint32_t *count, void *items) {
    *count = 0;
    return 0;
}

static int32_t list_devices(void *instance, uint32_t *count, void *items) {
    reach("devices");
    *count = 0;
    return 0;
}

static void nothing(void) {}

int32_t vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    reach("negotiate");
    *version = 2;
    return 0;
}

Function vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    if (strcmp(name, "vkCreateInstance") == 0) return (Function)create_instance;
    if (strcmp(name, "vkEnumerateInstanceExtensionProperties") == 0) return (Function)list_extensions;
    if (strcmp(name, "vkEnumeratePhysicalDevices") == 0) return (Function)list_devices;
    return instance ? nothing : NULL;
}
