package flow

const (
	// MaxSpare bounds a node's spare buffers, and maxOwnerSpare those of one client or one group.
	MaxSpare      = 512 << 20
	maxOwnerSpare = 256 << 20
	// maxUnannounced bounds the spare buffers of chunks that have overtaken their offers, for each peer.
	maxUnannounced = 32 << 20

	// A pipe may always have minWindow under way, so that many small messages overlap.
	// maxWindow is twice what 17 Gbit/s hold on a path of 60 ms.
	minWindow = 4 << 20
	maxWindow = 256 << 20

	// maxEarly bounds what one pipe sends for messages that have not been matched.
	maxEarly = 16 << 20

	// A receiver sends credit for creditBatch at a time. It holds credit back while its client has maxUndrained to copy out,
	// so that the sender's whole window still fits in staging on a LAN.
	creditBatch  = 4 << 20
	maxUndrained = 8 << 20

	// minWeight is the least that a chunk counts for in a window, since it takes a page of staging.
	minWeight = 4 << 10

	// maxChunks keeps sums of chunk counts from overflowing.
	maxChunks = 1 << 60

	// keptScratch is the most that is kept of a buffer for encoding. It holds any inline payload.
	keptScratch = 64 << 10
)
