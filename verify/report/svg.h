// A page's pictures, as inline SVG. Their colours come from the page's style sheet.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "verify/findings/report.h"

namespace fla_verify::svg {

// Error over limit for each head and position, and below it the worst head's curve. With `sequence_starts`
// the positions are tokens, and the edges of sequences and of their chunks are marked.
std::string error_figure(const ErrorMap& map, const std::vector<int64_t>& sequence_starts);

// The key to the map's colours.
std::string error_legend();

std::string line_figure(const Plot& plot);

// How the cases' worst ratios are spread.
std::string ratio_histogram(const std::vector<double>& ratios);

}  // namespace fla_verify::svg
