package weights

// A silent node is waited for, since it may return. One to which the links have found no path will not, until somebody opens a port.

import (
	"errors"
	"slices"

	"p2pd/internal/proto"
	"p2pd/link"
)

// noPathTo returns an error if that is why the node has not answered.
func (f findings) noPathTo(node string, version int64) error {
	noPath, found := errors.AsType[*link.NoPathError](f.silent[node])
	if !found {
		return nil
	}
	return proto.Blame(proto.AtNode(node), proto.Errorf(proto.PeerLost, "node %q may have version %d, but %v", node, version, noPath))
}

// beyondReach returns an error if some nodes may yet hold a version, and there is no path to any of them.
func (f findings) beyondReach(version int64) error {
	nodes := f.mayReturn()
	mayAnswer := func(node string) bool { return f.noPathTo(node, version) == nil }
	if len(nodes) == 0 || slices.ContainsFunc(nodes, mayAnswer) {
		return nil
	}
	return f.noPathTo(slices.Min(nodes), version)
}

func isNoPath(err error) bool {
	_, is := errors.AsType[*link.NoPathError](err)
	return is
}

// askAround learns from the other nodes what a publisher with no path to this one has announced.
func (s *Store) askAround() {
	for _, key := range s.awaitedKeys() {
		_, _ = s.refresh(s.ctx, key) // It fails only when the store closes.
	}
}
