package session

// A private daemon belongs to one job. Its clients introduce it to the job's other daemons, and it ends with them.

import (
	"context"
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

// Deserted is closed when a private daemon has no client left, and no elastic job needs its vote. It is never closed for any other.
func (s *Server) Deserted() <-chan struct{} { return s.deserted }

// noteIfDeserted needs the control lock. From then on no client is let in, so one that comes too late starts another daemon.
func (s *Server) noteIfDeserted() {
	for client := range s.sessions {
		if !client.observing {
			return
		}
	}
	if s.jobs.Needed(awake.Now()) {
		s.watchJobs()
		return
	}
	if s.config.Private && !s.stopped() {
		close(s.deserted)
	}
}

func (s *session) observe(f proto.Observe) error {
	s.server.control.Lock()
	defer s.server.control.Unlock()
	s.observing = f.Only
	return nil
}

func (s *session) meet(f proto.Meet) error {
	addresses, err := parseIntroduced(f.Addresses)
	switch {
	case !s.server.config.Private:
		s.deliver(proto.Done{Op: f.Op, Code: proto.Refused, Text: "only a private daemon lets a client choose whom it joins"})
	case err != nil:
		s.deliver(proto.Done{Op: f.Op, Code: proto.Invalid, Text: err.Error()})
	case s.meeting.Load():
		s.deliver(proto.Done{Op: f.Op, Code: proto.Limit, Text: "this client's last request to join a node is still under way"})
	default:
		met := s.introduce(f.Node, addresses)
		s.slow.start(f.Op, func(ctx context.Context) (any, error) {
			select {
			case err := <-met:
				return noResult{}, err
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}, nil)
	}
	return nil
}

// introduce cannot be stopped, so it may outlast the request.
func (s *session) introduce(node string, addresses []netip.AddrPort) <-chan error {
	met := make(chan error, 1)
	s.meeting.Store(true)
	s.server.workers.Go(func() {
		err := s.server.config.Cluster.Meet(node, addresses)
		if err != nil {
			err = proto.Blame(proto.AtNode(node), proto.Errorf(proto.PeerLost, "%v", err))
		}
		s.meeting.Store(false)
		met <- err
	})
	return met
}

func parseIntroduced(list string) ([]netip.AddrPort, error) {
	texts := strings.SplitN(list, " ", maxIntroduced+1)
	if len(texts) > maxIntroduced {
		return nil, fmt.Errorf("a node has at most %d addresses", maxIntroduced)
	}
	addresses := make([]netip.AddrPort, len(texts))
	for i, text := range texts {
		var err error
		addresses[i], err = netip.ParseAddrPort(text)
		if err != nil {
			return nil, fmt.Errorf("%.64q is not IP:PORT", text)
		}
	}
	return addresses, nil
}
