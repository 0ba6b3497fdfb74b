package link

import (
	"context"
	"time"
)

// Measure returns the round trip to a node, over the path that a link would take. It keeps no connection and opens no bundle.
// Where TCP runs from end to end the figure is the kernel's, to which busy processors add nothing.
func (e *Endpoint) Measure(ctx context.Context, node string) (time.Duration, error) {
	ctx, cancel := e.untilClose(ctx)
	defer cancel()
	c, err := e.open(ctx, node, e.introduceFor(forCheck), relayedTier)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	return c.describe().minRTT, nil
}
