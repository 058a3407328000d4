// The routines of the convolution modules.
#include "routines/routine_list.hpp"

#include "routines/adder.h"
#include "routines/convolution.h"
#include "routines/pooling.h"
