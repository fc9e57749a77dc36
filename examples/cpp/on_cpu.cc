// The softmax of a matrix, and of a row that arrives in two pieces.
#include <softfuse/softfuse.h>

#include <array>
#include <cstdio>

namespace sf = softfuse;

int main() {
  const std::array<float, 4> x{0, 2, 3, 1};
  std::array<float, 4> p{};
  sf::softmax(sf::view(x.data(), {2, 2}), sf::view(p.data(), {2, 2}));
  std::printf("two rows: %.4f %.4f | %.4f %.4f\n", p[0], p[1], p[2], p[3]);

  std::array<float, 2> max{};
  std::array<float, 2> sum{};
  const auto state = [&](int i) {
    return sf::StateView{sf::view(&max[i], {}), sf::view(&sum[i], {})};
  };
  sf::softmax_state(sf::view(x.data(), {2}), state(0));
  sf::softmax_state(sf::view(&x[2], {2}), state(1));
  sf::merge_states(std::array<sf::ConstStateView, 2>{state(0), state(1)}, state(0));
  sf::softmax(sf::view(x.data(), {2}), sf::view(p.data(), {2}), {.state = state(0)});
  std::printf("the first half of one row: %.4f %.4f\n", p[0], p[1]);
}
