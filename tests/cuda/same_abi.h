// Whether a declaration of ours is passed and returned just as NVIDIA's is.
#include <type_traits>

template <class Ours, class Theirs>
constexpr bool same_abi = std::is_same_v<Ours, Theirs> ||
                          (std::is_same_v<Ours, int> && std::is_enum_v<Theirs> &&
                           sizeof(std::conditional_t<std::is_enum_v<Theirs>, Theirs, char>) == 4);

template <class Ours, class Theirs>
constexpr bool same_abi<Ours*, Theirs*> =
    std::is_const_v<Ours> == std::is_const_v<Theirs> &&
    (std::is_void_v<Ours> || same_abi<std::remove_const_t<Ours>, std::remove_const_t<Theirs>>);

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
  requires(sizeof...(Ours) == sizeof...(Theirs))
constexpr bool same_abi<OurResult(Ours...), TheirResult(Theirs...)> =
    same_abi<OurResult, TheirResult> && (same_abi<Ours, Theirs> && ...);
