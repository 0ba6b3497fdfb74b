package weights

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"p2pd/internal/proto"
)

// holding is a replica, as its node reports it.
type holding struct {
	record
	Node           string
	Whole, Pulling bool
	Metadata       json.RawMessage `json:",omitempty"`
}

// findings is what the nodes have said of a name, or of all names of a scope.
type findings struct {
	holdings []holding // by node
	answered map[string]bool
	silent   map[string]error

	// These are set by a canvass.
	began    time.Time
	unmet    error
	doubtful bool
	alone    bool // no other node has answered, and some may be running
	hesitant bool // it is alone, and has not published this name since
}

// report needs s.mu.
func (s *Store) report(key Key) (a answer) {
	if sh := s.shelves[key]; sh != nil {
		a.History = sh.history
	}
	replicas := slices.Values(s.named[key])
	if key.Name == "" {
		replicas = maps.Values(s.replicas)
	}
	for r := range replicas {
		if r.Scope == key.Scope && !r.hidden && !r.deleted {
			h := holding{record: r.record, Node: s.config.Node, Whole: r.missing == 0, Pulling: r.pull != nil}
			if len(r.layout.metadata) <= proto.MaxListedMetadata {
				h.Metadata = r.layout.metadata
			}
			a.Holdings = append(a.Holdings, h)
		}
	}
	return a
}

// survey asks every node, and learns what they know. A node that missed a deletion is corrected.
func (s *Store) survey(ctx context.Context, key Key, also ...string) findings {
	return s.surveyWith(ctx, question{Action: askReport, Key: key}, also)
}

func (s *Store) surveyWith(ctx context.Context, q question, also []string) findings {
	key := q.Key
	answers, silent := s.broadcast(ctx, q, also...)
	f := findings{answered: map[string]bool{}, silent: silent}
	var all history
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		f.answered[node] = true
		h := answers[node].History
		all = history{append(all.Records, h.Records...), append(all.Deleted, h.Deleted...), max(all.Through, h.Through)}
		f.holdings = append(f.holdings, answers[node].Holdings...)
	}
	s.mu.Lock()
	if key.Name != "" {
		for _, h := range f.holdings {
			all.Records = append(all.Records, h.record)
		}
		s.learn(key, all)
	}
	behind := map[Key][]string{}
	f.holdings = slices.DeleteFunc(f.holdings, func(h holding) bool {
		deleted := s.shelves[h.Key].isDeleted(h.Number)
		if deleted {
			behind[h.Key] = append(behind[h.Key], h.Node)
		}
		return deleted
	})
	for key, nodes := range behind {
		correction := question{Action: askLearn, Key: key, History: s.shelves[key].history}
		s.spawn(func() { s.askEach(s.ctx, nodes, correction) })
	}
	s.mu.Unlock()
	return f
}

func (f findings) of(id uint64) []holding {
	return slices.DeleteFunc(slices.Clone(f.holdings), func(h holding) bool { return h.ID != id })
}

func (f findings) inventory() proto.Inventory {
	in := proto.Inventory{Versions: []proto.StoredVersion{}, Silent: append([]string{}, slices.Sorted(maps.Keys(f.silent))...)}
	if doubt := f.doubt(); doubt != nil {
		in.Doubt = doubt.Error()
	}
	slices.SortStableFunc(f.holdings, func(a, b holding) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Number, b.Number)) })
	for i, h := range f.holdings {
		if i == 0 || h.ID != f.holdings[i-1].ID {
			in.Versions = append(in.Versions, proto.StoredVersion{
				Name: h.Name, Version: h.Number, Bytes: h.Bytes, Tensors: h.Tensors, Published: h.Published, Metadata: h.Metadata,
				Whole: []string{}, Partial: []string{},
			})
		}
		if v := &in.Versions[len(in.Versions)-1]; h.Whole {
			v.Whole = append(v.Whole, h.Node)
		} else {
			v.Partial = append(v.Partial, h.Node)
		}
	}
	return in
}

// List returns the versions that any node holds.
func (s *Store) List(ctx context.Context, key Key) (proto.Inventory, error) {
	f, err := s.settle(ctx, key)
	return f.inventory(), err
}

// Delete removes one version from every node, or with 0, all of a name. It returns those that some node held.
func (s *Store) Delete(ctx context.Context, key Key, number int64) (proto.Inventory, error) {
	f, err := s.settle(ctx, key)
	if err != nil {
		return proto.Inventory{}, err
	}
	f.holdings = slices.DeleteFunc(f.holdings, func(h holding) bool { return number != 0 && h.Number != number })
	s.mu.Lock()
	_, known := s.choose(key, Wish{Version: number})
	deletion := history{Deleted: []int64{number}}
	if number == 0 {
		deletion = history{Through: s.shelves[key].highest()}
	}
	s.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return proto.Inventory{}, ctx.Err()
	case !known && len(f.holdings) == 0 && f.doubtful:
		return proto.Inventory{}, f.doubt()
	case !known && len(f.holdings) == 0:
		return proto.Inventory{}, proto.Errorf(proto.Invalid, "no node has such a version under this token")
	}
	_, f.silent = s.broadcast(ctx, question{Action: askLearn, Key: key, History: deletion}, slices.Collect(maps.Keys(f.answered))...)
	return f.inventory(), ctx.Err()
}
