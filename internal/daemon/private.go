package daemon

// A private daemon belongs to one job. Its clients introduce it to the job's other daemons, and it ends with them.

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

const (
	// firstClientTimeout ends a private daemon whose starter was killed before it attached.
	firstClientTimeout = 10 * time.Second
	// maxIntroduced is above the number of addresses that a node can advertise.
	maxIntroduced = 64
)

// Deserted is closed when a private daemon has no client left. It is never closed for any other.
func (d *Daemon) Deserted() <-chan struct{} { return d.deserted }

// noteIfDeserted needs d.mu. From then on no client is let in, so one that comes too late starts another daemon.
func (d *Daemon) noteIfDeserted() {
	for s := range d.sessions {
		if !s.observing {
			return
		}
	}
	if d.config.Private && !closed(d.deserted) {
		close(d.deserted)
	}
}

func (d *Daemon) awaitFirstClient() {
	late, stop := awake.After(firstClientTimeout)
	defer stop()
	select {
	case <-d.stopping:
	case <-late:
		d.mu.Lock()
		defer d.unlock()
		d.noteIfDeserted()
	}
}

func (s *session) meet(f proto.Meet) {
	d := s.daemon
	addresses, err := parseIntroduced(f.Addresses)
	switch {
	case !d.config.Private:
		s.Done(proto.Done{Op: f.Op, Code: proto.Refused, Text: "only a private daemon lets a client choose whom it joins"})
	case err != nil:
		s.Done(proto.Done{Op: f.Op, Code: proto.Invalid, Text: err.Error()})
	case s.meeting:
		s.Done(proto.Done{Op: f.Op, Code: proto.Limit, Text: "this client's last introduction is still under way"})
	default:
		s.meeting, s.meetOp = true, f.Op
		d.offload(func() { err = d.cluster.Meet(f.Node, addresses) }, func() {
			if s.meeting = false; err != nil {
				s.answerMeet(proto.Done{Op: f.Op, Code: proto.PeerLost, Text: err.Error()})
			} else {
				s.answerMeet(proto.Done{Op: f.Op})
			}
		})
	}
}

// answerMeet does nothing, and returns false, if the client does not await that answer.
func (s *session) answerMeet(done proto.Done) bool {
	awaited := done.Op != 0 && done.Op == s.meetOp && s.daemon.sessions[s]
	if awaited {
		s.meetOp = 0
		s.Done(done)
	}
	return awaited
}

func parseIntroduced(list string) ([]netip.AddrPort, error) {
	texts := strings.SplitN(list, " ", maxIntroduced+1)
	if len(texts) > maxIntroduced {
		return nil, fmt.Errorf("a node has at most %d addresses", maxIntroduced)
	}
	addresses := make([]netip.AddrPort, len(texts))
	for i, text := range texts {
		var err error
		if addresses[i], err = netip.ParseAddrPort(text); err != nil {
			return nil, fmt.Errorf("%.64q is not IP:PORT", text)
		}
	}
	return addresses, nil
}
