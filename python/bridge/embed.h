/* The library's interface for language bindings, one header for each layer.
 *
 * A binding is built together with the library. These headers are not installed, and unlike those
 * in include/vecenv they may change in any release.
 */
#ifndef PYTHON_BRIDGE_EMBED_H
#define PYTHON_BRIDGE_EMBED_H

#include "runtime/learner/embed.h"
#include "runtime/os/embed.h"
#include "runtime/supervisor/embed.h"
#include "runtime/worker/embed.h"

#endif
