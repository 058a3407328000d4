// The routines of CUDAMatrix.
#include "routines/routine_list.hpp"

#include "routines/capsules.h"
#include "routines/housekeeping.h"
#include "routines/indexing.h"
#include "routines/lines.h"
#include "routines/lstm.h"
#include "routines/patches.h"
#include "routines/sampling.h"
#include "routines/softmax.h"
