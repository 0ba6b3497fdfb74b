package client

import (
	"errors"
	"time"
)

// Die ends the connection as the death of its process would.
func (d *Daemon) Die() {
	d.abort(errors.New("the test has ended this client"))
	<-d.ended
}

// SetStallTimeout sets how long a copy that has been cancelled still waits for the daemon.
func (s *Store) SetStallTimeout(timeout time.Duration) { s.stallTimeout = timeout }

var ExchangeState = exchangeState
