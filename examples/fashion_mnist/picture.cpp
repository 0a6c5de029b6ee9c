#include "picture.hpp"

#include <zlib.h>

#include <array>
#include <fstream>
#include <stdexcept>

namespace fashion {
namespace {

using std::int64_t;
using Colour = std::array<std::uint8_t, 3>;

constexpr Colour white = {255, 255, 255};
constexpr Colour blue = {50, 110, 230};
constexpr Colour green = {60, 175, 90};
constexpr Colour red = {230, 60, 50};

constexpr int zoom = 2;
constexpr int frame = 3;
constexpr int tile = side * zoom + 2 * frame;
constexpr int gap = 4;
constexpr int query_gap = 12;

std::string big_endian(std::size_t number) {
  std::string bytes;
  for (int shift = 24; shift >= 0; shift -= 8) bytes.push_back(static_cast<char>(number >> shift));
  return bytes;
}

std::string png_chunk(const std::string& type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body +
         big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

class Canvas {
 public:
  Canvas(int64_t width, int64_t height) : width_(width), height_(height), pixels_(width * height, white) {}

  void draw(const Dataset& dataset, int64_t index, const Colour& border, int64_t left, int64_t top) {
    const auto image = dataset.images.values<const std::uint8_t>().subspan(index * side * side);
    for (int y = 0; y < tile; ++y) {
      for (int x = 0; x < tile; ++x) {
        Colour& pixel = pixels_[(top + y) * width_ + left + x];
        pixel = border;
        if (std::min(x, y) < frame || std::max(x, y) >= tile - frame) continue;
        pixel.fill(image[(y - frame) / zoom * side + (x - frame) / zoom]);
      }
    }
  }

  std::string png() const {
    std::vector<Bytef> rows;
    for (int64_t at = 0; at < std::ssize(pixels_); ++at) {
      if (at % width_ == 0) rows.push_back(0);  // Each row starts with its filter: none.
      rows.insert(rows.end(), pixels_[at].begin(), pixels_[at].end());
    }
    uLongf size = compressBound(rows.size());
    std::string deflated(size, '\0');
    if (compress(reinterpret_cast<Bytef*>(deflated.data()), &size, rows.data(), rows.size()) != Z_OK) {
      throw std::runtime_error("could not compress the picture");
    }
    const std::string eight_bit_rgb = {8, 2, 0, 0, 0};
    return "\x89PNG\r\n\x1a\n" + png_chunk("IHDR", big_endian(width_) + big_endian(height_) + eight_bit_rgb) +
           png_chunk("IDAT", deflated.substr(0, size)) + png_chunk("IEND", "");
  }

 private:
  int64_t width_;
  int64_t height_;
  std::vector<Colour> pixels_;
};

}  // namespace

void draw_neighbours(const std::filesystem::path& file, const Dataset& queries, const Dataset& library,
                     const plait::Array& neighbours) {
  const int64_t k = neighbours.shape()[1];
  const std::vector<int64_t> nearest = neighbours.to_vector<int64_t>();
  const std::span<const int64_t> query_labels = queries.labels.values<const int64_t>();
  const std::span<const int64_t> library_labels = library.labels.values<const int64_t>();

  Canvas canvas(gap + query_gap + (k + 1) * (tile + gap), gap + classes * (tile + gap));
  for (int64_t label = 0; label < classes; ++label) {
    const int64_t query = std::ranges::find(query_labels, label) - query_labels.begin();
    if (query == queries.size()) continue;
    const int64_t top = gap + label * (tile + gap);
    canvas.draw(queries, query, blue, gap, top);
    for (int64_t rank = 0; rank < k; ++rank) {
      const int64_t found = nearest[query * k + rank];
      const int64_t left = gap + query_gap + (rank + 1) * (tile + gap);
      canvas.draw(library, found, library_labels[found] == label ? green : red, left, top);
    }
  }

  std::ofstream stream(file, std::ios::binary);
  if (!(stream << canvas.png() << std::flush)) throw std::runtime_error("cannot write " + file.string());
}

}  // namespace fashion
