// Tells a listener of each call that a real card would have answered otherwise.
#include "simulation.h"

static void (*_Atomic listener)(Doubt);

API void simulation_listen(void (*new_listener)(Doubt)) { listener = new_listener; }

// The listener is Python, so none of our locks may be held.
void doubt(Doubt kind) {
  void (*tell)(Doubt) = listener;
  if (tell) tell(kind);
}
