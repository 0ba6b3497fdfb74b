package rendezvous

import (
	"errors"
	"fmt"

	"p2pd/internal/wire"
)

type noteKind uint8

const (
	noteClaim    noteKind = iota + 1 // to every node: I want this rank
	noteAnswer                       // the same, in reply to a claim
	noteRefuse                       // your claim conflicts with one that came first
	noteWithdraw                     // this claim no longer waits
	notePropose                      // from rank 0's node: here is the roster
	noteAccept                       // my ranks on it are ready for messages
	noteStart                        // everyone has accepted
	noteAbort                        // someone will not
	noteGone                         // this rank has left the group, or died
)

// note is a message between Groups. Each kind uses the fields that encode writes for it.
type note struct {
	kind  noteKind
	group string
	claim
	roster
	reason  string
	orderly bool
}

func (n note) encode() []byte {
	w := wire.Writer(nil).U8(uint8(n.kind)).Text(n.group)
	switch n.kind {
	case noteClaim, noteAnswer:
		return w.Int(n.rank).Text(n.nonce).Int(n.size).Text(n.digest).I64(n.at)
	case noteRefuse, noteWithdraw:
		return w.Int(n.rank).Text(n.nonce).Text(n.reason)
	case notePropose, noteStart:
		w = w.U64(n.epoch).U64(n.attempt).Int(len(n.nodes))
		for rank, node := range n.nodes {
			w = w.Text(node).Text(n.nonces[rank])
		}
		return w
	case noteGone:
		return w.U64(n.epoch).U64(n.attempt).Int(n.rank).Bool(n.orderly).Text(n.reason)
	}
	return w.U64(n.epoch).U64(n.attempt)
}

func parseNote(from string, encoded []byte) (note, error) {
	r := wire.NewReader(encoded)
	n := note{kind: noteKind(r.U8()), group: r.Text(), claim: claim{node: from}}
	switch n.kind {
	case noteClaim, noteAnswer:
		n.rank, n.nonce, n.size, n.digest, n.at = r.Int(), r.Text(), r.Int(), r.Text(), r.I64()
		return n, errors.Join(r.Err(), Claim{Group: n.group, Rank: n.rank, Size: n.size, Nonce: n.nonce}.validate())
	case noteRefuse, noteWithdraw:
		n.rank, n.nonce, n.reason = r.Int(), r.Text(), r.Text()
	case notePropose, noteStart:
		n.round = round{r.U64(), r.U64()}
		for range r.Count(8) {
			n.nodes, n.nonces = append(n.nodes, r.Text()), append(n.nonces, r.Text())
		}
		if len(n.nodes) == 0 || n.nodes[0] != from {
			return n, errors.New("a roster must come from the node of its rank 0")
		}
	case noteGone:
		n.round, n.rank, n.orderly, n.reason = round{r.U64(), r.U64()}, r.Int(), r.Bool(), r.Text()
	case noteAccept, noteAbort:
		n.round = round{r.U64(), r.U64()}
	default:
		return n, fmt.Errorf("unknown group message %d", n.kind)
	}
	return n, r.Err()
}
