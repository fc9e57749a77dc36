#pragma once

// The library is built with hidden symbols; this marks the ones that callers link to.
#define SOFTFUSE_API __attribute__((visibility("default")))
