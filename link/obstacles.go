package link

import (
	"fmt"
	"time"

	"p2pd/internal/awake"
)

// stallMemory lets a timeout be explained after it has recalled the chunks that were stuck.
const stallMemory = 2 * time.Second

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
	stalled := b.bulkStalled.Sub(b.bulkProgress)
	if stalled > 0 && awake.Since(b.bulkStalled) < stallMemory {
		return fmt.Errorf("no chunk has got through for %v: %w", stalled.Round(time.Second), b.diagnosis())
	}
	return nil
}

func (b *bundle) noteStall(now time.Time) {
	if b.scheduler.Len() > 0 && now.Sub(b.bulkProgress) > stallSuspicion {
		b.bulkStalled = now
	}
}
