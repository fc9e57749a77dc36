// The whole public API.
#pragma once

#include "softfuse/attention.h"      // IWYU pragma: export
#include "softfuse/errors.h"         // IWYU pragma: export
#include "softfuse/gradients.h"      // IWYU pragma: export
#include "softfuse/linear.h"         // IWYU pragma: export
#include "softfuse/linear_losses.h"  // IWYU pragma: export
#include "softfuse/losses.h"         // IWYU pragma: export
#include "softfuse/matmul.h"         // IWYU pragma: export
#include "softfuse/rows.h"           // IWYU pragma: export
#include "softfuse/runtime.h"        // IWYU pragma: export
#include "softfuse/sample.h"         // IWYU pragma: export
#include "softfuse/scores.h"         // IWYU pragma: export
#include "softfuse/states.h"         // IWYU pragma: export
#include "softfuse/topk.h"           // IWYU pragma: export
#include "softfuse/view.h"           // IWYU pragma: export
