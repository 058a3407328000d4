// The rows of batch norm's table of coefficients, which has a column for each channel.
#pragma once

// In the backward pass, SECOND_SCALE_ROW multiplies the forward pass's input.
enum CoefficientRow { SCALE_ROW, SHIFT_ROW, MEAN_ROW, INVERSE_STD_ROW, SECOND_SCALE_ROW = MEAN_ROW };
