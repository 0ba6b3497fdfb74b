package weights

import (
	"time"
)

// reserve has nodes keep a version, and the base if that is not 0, until release is called.
//
// A reservation is a feed that wants no piece. It is apart from those that do, because a fetch gives these up whenever
// their source is slow to answer, and the source would then let the version go.
func (s *Store) reserve(nodes []string, version, base uint64) (release func()) {
	s.mu.Lock()
	s.transfers++
	transfer := s.transfers
	s.mu.Unlock()
	tellAll := func(k kind) {
		for _, node := range nodes {
			if node != s.config.Node {
				s.tell(node, message{kind: k, transfer: transfer, version: version, base: base})
			}
		}
	}

	tellAll(kindWant)
	released, renewalsEnded := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(renewalsEnded)
		for {
			select {
			case <-released:
				return
			case <-time.After(abandonedAfter / 3):
				tellAll(kindWant)
			}
		}
	}()
	return func() {
		close(released)
		<-renewalsEnded
		tellAll(kindStop)
	}
}
