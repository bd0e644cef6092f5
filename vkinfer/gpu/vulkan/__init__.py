"""The Vulkan loader, the instance, and what a physical device offers."""
