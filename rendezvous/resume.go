package rendezvous

import (
	"errors"
	"fmt"
)

// Resume seats a claim in the group that it had formed before this node restarted, without asking anyone. The epoch,
// attempt and nodes are those that it had then. The holder hears Placed, and then only Gone.
func (g *Groups) Resume(c Claim, epoch, attempt uint64, nodes []string, holder Holder) (*Seat, error) {
	if len(nodes) != c.Size || c.Rank < 0 || c.Rank >= len(nodes) {
		return nil, errors.New("the roster does not fit the claim")
	}
	if nodes[c.Rank] != g.node {
		return nil, fmt.Errorf("the rank was on node %q, and this daemon is named %q", nodes[c.Rank], g.node)
	}
	s, err := g.seat(c, holder)
	if err == nil {
		s.formed = true
		s.place(&roster{round: round{epoch, attempt}, nodes: nodes})
	}
	return s, err
}

// Attempt returns, once the seat is placed, the number that Resume needs besides the epoch.
func (s *Seat) Attempt() uint64 { return s.roster.attempt }

// Await sets whether the ranks of a node outlive its Down, because it is expected back.
func (s *Seat) Await(node string, on bool) {
	if s.awaited == nil {
		s.awaited = map[string]bool{}
	}
	s.awaited[node] = on
}

// Drop takes a rank for gone, as if its node had said so.
func (s *Seat) Drop(rank int, cause string, orderly bool) {
	if s.roster != nil && rank >= 0 && rank < s.size {
		s.markGone(rank, cause, orderly)
	}
}
