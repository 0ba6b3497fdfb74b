package link

import (
	"fmt"
	"time"

	"p2pd/internal/awake"
)

// Obstacles says, for each peer that this node has something for and cannot get it to, why that is.
// Unlike [Endpoint.Unreachable], it also covers a peer that takes messages and no chunks.
func (e *Endpoint) Obstacles() map[string]error {
	obstacles := map[string]error{}
	e.eachBundle(func(b *bundle) {
		err := b.obstacle()
		if err != nil {
			obstacles[b.peer.name] = err
		}
	})
	return obstacles
}

func (b *bundle) obstacle() error {
	err := b.unreachable()
	if err != nil {
		return err
	}
	stalled := awake.Since(b.bulkProgress)
	if b.scheduler.Len() > 0 && stalled > stallSuspicion {
		return fmt.Errorf("no chunk has got through for %v: %w", stalled.Round(time.Second), b.diagnosis())
	}
	return nil
}
