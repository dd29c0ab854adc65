// One unit of compilation, so that the parts can be inlined into each other.

#include "attention.h"
#include "llama.h"
#include "packing.h"
