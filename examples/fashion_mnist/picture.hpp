#pragma once

#include "dataset.hpp"

namespace fashion {

/// Writes a PNG with a row for the first query of each class: the query, then the images of `library` that
/// `neighbours`, `i64[queries,k]`, names. A neighbour is framed green if it is of the query's class, else
/// red.
void draw_neighbours(const std::filesystem::path& file, const Dataset& queries, const Dataset& library,
                     const plait::Array& neighbours);

}  // namespace fashion
