// NVRTC knows the mathematical functions without a header. This one is precompiled.
#include <math.h>
