package daemon

// The nodes of a party exchange these notices around a restart:
//
//	pause   from a node that is draining, again and again: start nothing new with me
//	paused  this is how far I have come, and what I am still receiving from you
//	parted  all that had begun is over, and I am going
//	back    my first rank has resumed: wait so long for the others, of which I will then give up those that have not
//	sync    after a restart, once each way: all my ranks are here, and this is what I still need to hear
//	thaw    I have had every node's sync
//	absent  in answer to a sync: I know nothing of this group, and my clients have had their time to tell me
//
// drain.go is the side that goes, and resume.go the side that comes back.

import (
	"encoding/json"
	"fmt"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/collective"
	"p2pd/internal/proto"
)

type notice struct {
	Kind     string
	Epoch    uint64
	Run      uint64              `json:",omitempty"` // the sender's incarnation
	Wait     time.Duration       `json:",omitempty"`
	Position collective.Position `json:",omitzero"`
	Busy     int                 `json:",omitempty"`
	Gone     []proto.Departure   `json:",omitempty"`
}

func (p *party) tell(node string, n notice) {
	n.Epoch = p.epoch
	p.daemon.tellNotice(node, n)
}

func (d *Daemon) tellNotice(node string, n notice) {
	encoded, _ := json.Marshal(n) // it cannot fail
	d.tell(node, forRestarts, encoded)
}

func (d *Daemon) heardNotice(node string, msg []byte) error {
	var n notice
	if err := json.Unmarshal(msg, &n); err != nil {
		return err
	}
	p := d.parties[n.Epoch]
	if p == nil {
		if n.Kind == "sync" && awake.Since(d.startedAwake) > d.config.Grace {
			d.tellNotice(node, notice{Kind: "absent", Epoch: n.Epoch})
		}
		return nil
	}
	from := p.nodes[node]
	if from == nil {
		return fmt.Errorf("it holds no rank of the group with epoch %d", n.Epoch)
	}
	switch n.Kind {
	case "pause":
		p.heardPause(node, n.Wait)
	case "paused":
		from.paused = &n
	case "parted":
		p.await(node, n.Wait)
		p.lose(node, true)
	case "back":
		p.await(node, n.Wait)
	case "sync":
		p.heardSync(node, n)
	case "thaw":
		from.halts = from.away != nil
	case "absent":
		p.dropNode(node, leftOrderly)
	default:
		return fmt.Errorf("unknown notice %.32q", n.Kind)
	}
	p.settle()
	return nil
}
