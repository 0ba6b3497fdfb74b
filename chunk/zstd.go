package chunk

import (
	"fmt"

	"github.com/klauspost/compress/zstd"
)

// The zstd coders are made on first use, since weights never need them. Used on whole frames, they start no goroutines.
type (
	zstdEncoder struct {
		coder *zstd.Encoder
		frame []byte
	}
	zstdDecoder struct{ coder *zstd.Decoder }
)

// encode returns a frame that is valid until the next call.
func (e *zstdEncoder) encode(block []byte) []byte {
	if e.coder == nil {
		e.coder, _ = zstd.NewWriter(nil, // these options are valid
			zstd.WithEncoderLevel(zstd.SpeedFastest),
			zstd.WithAllLitEntropyCompression(true),
			zstd.WithEncoderConcurrency(1),
			zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(BlockSize),
			zstd.WithLowerEncoderMem(true))
	}
	e.frame = e.coder.EncodeAll(block, e.frame[:0])
	return e.frame
}

func (d *zstdDecoder) decode(block, frame []byte) error {
	if d.coder == nil {
		d.coder, _ = zstd.NewReader(nil, // these options are valid
			zstd.WithDecoderConcurrency(1),
			zstd.WithDecoderMaxMemory(BlockSize),
			zstd.WithDecoderMaxWindow(BlockSize),
			zstd.WithDecodeAllCapLimit(true))
	}
	decoded, err := d.coder.DecodeAll(frame, block[:0:len(block)])
	if err != nil {
		return fmt.Errorf("%w: %w", errMalformed, err)
	}
	if len(decoded) != len(block) {
		return errMalformed
	}
	return nil
}
