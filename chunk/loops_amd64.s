// Each loop here takes one or more whole steps, and does what its namesake in loops.go does.

#include "go_asm.h"
#include "textflag.h"

// ROTATE turns the 16-bit words of y left by X14 bits. X15 holds 16 minus that.
#define ROTATE(y) \
	VPSRLW X15, y, Y4; \
	VPSLLW X14, y, y;  \
	VPOR   Y4, y, y

// func splitAVX2(low, high, src []byte, rotation int)
TEXT ·splitAVX2(SB), NOSPLIT, $0-80
	MOVQ     low_base+0(FP), DI
	MOVQ     low_len+8(FP), CX
	MOVQ     high_base+24(FP), DX
	MOVQ     src_base+48(FP), SI
	MOVQ     rotation+72(FP), AX
	MOVQ     $16, BX
	SUBQ     AX, BX
	VMOVQ    AX, X14
	VMOVQ    BX, X15
	VPCMPEQW Y13, Y13, Y13
	VPSRLW   $8, Y13, Y13  // the low byte of every word
	XORQ     AX, AX
	PCALIGN  $32

next:
	VMOVDQU   (SI)(AX*2), Y0
	VMOVDQU   32(SI)(AX*2), Y1
	ROTATE(Y0)
	ROTATE(Y1)
	VPSRLW    $8, Y0, Y2
	VPSRLW    $8, Y1, Y3
	VPAND     Y13, Y0, Y0
	VPAND     Y13, Y1, Y1
	VPACKUSWB Y1, Y0, Y0
	VPACKUSWB Y3, Y2, Y2
	VPERMQ    $0xd8, Y0, Y0 // packing works within each half of a vector
	VPERMQ    $0xd8, Y2, Y2
	VMOVDQU   Y0, (DI)(AX*1)
	VMOVDQU   Y2, (DX)(AX*1)
	ADDQ      $const_vectorSize, AX
	CMPQ      AX, CX
	JB        next
	VZEROUPPER
	RET

// AHEAD is how far mergeAVX2 fetches ahead in a plane. Its output and a raw plane are seldom in
// the cache, and the processor's own prefetcher stops at the end of each page.
#define AHEAD 1024

// func mergeAVX2(dst, low, high []byte, rotation int)
TEXT ·mergeAVX2(SB), NOSPLIT, $0-80
	MOVQ    dst_base+0(FP), DI
	MOVQ    low_base+24(FP), SI
	MOVQ    low_len+32(FP), CX
	MOVQ    high_base+48(FP), DX
	MOVQ    rotation+72(FP), AX
	MOVQ    $16, BX
	SUBQ    AX, BX
	VMOVQ   BX, X14
	VMOVQ   AX, X15
	XORQ    AX, AX
	PCALIGN $32

next:
	PREFETCHT0 AHEAD(SI)(AX*1)
	PREFETCHT0 (2*AHEAD)(DI)(AX*2)
	VPERMQ     $0xd8, (SI)(AX*1), Y2 // unpacking works within each half of a vector
	VPERMQ     $0xd8, (DX)(AX*1), Y3
	VPUNPCKLBW Y3, Y2, Y0
	VPUNPCKHBW Y3, Y2, Y1
	ROTATE(Y0)
	ROTATE(Y1)
	VMOVDQU    Y0, (DI)(AX*2)
	VMOVDQU    Y1, 32(DI)(AX*2)
	ADDQ       $const_vectorSize, AX
	CMPQ       AX, CX
	JB         next
	VZEROUPPER
	RET

// MARK_UNEQUAL stores at DI, and steps past, a word with a bit for each byte that failed the comparisons in Y0 and Y1.
#define MARK_UNEQUAL \
	VPMOVMSKB Y0, AX;   \
	VPMOVMSKB Y1, BX;   \
	SHLQ      $32, BX;  \
	ORQ       BX, AX;   \
	NOTQ      AX;       \
	MOVQ      AX, (DI); \
	ADDQ      $8, DI

// func markNonzeroAVX2(marks []uint64, src []byte)
TEXT ·markNonzeroAVX2(SB), NOSPLIT, $0-48
	MOVQ    marks_base+0(FP), DI
	MOVQ    marks_len+8(FP), CX
	MOVQ    src_base+24(FP), SI
	VPXOR   Y2, Y2, Y2
	PCALIGN $32

next:
	VPCMPEQB (SI), Y2, Y0
	VPCMPEQB 32(SI), Y2, Y1
	MARK_UNEQUAL
	ADDQ     $const_markedBytes, SI
	DECQ     CX
	JNZ      next
	VZEROUPPER
	RET

// BROADCAST fills y, whose lower half is x, with the 16-bit word in AX.
#define BROADCAST(x, y) \
	VMOVD        AX, x; \
	VPBROADCASTW x, y

// func packAVX2(packed []byte, marks []uint64, src []byte, base byte)
TEXT ·packAVX2(SB), NOSPLIT, $0-73
	MOVQ    packed_base+0(FP), DX
	MOVQ    marks_base+24(FP), DI
	MOVQ    marks_len+32(FP), CX
	MOVQ    src_base+48(FP), SI
	MOVBLZX base+72(FP), AX
	IMULL   $0x0101, AX
	BROADCAST(X13, Y13)
	MOVL    $0x0f0f, AX
	BROADCAST(X14, Y14)
	MOVL    $0x1001, AX // multiplies the first byte of two by 1, and the second by 16
	BROADCAST(X15, Y15)
	PCALIGN $32

next:
	VMOVDQU    (SI), Y0
	VMOVDQU    32(SI), Y1
	VPSUBB     Y13, Y0, Y0
	VPSUBB     Y13, Y1, Y1
	VPAND      Y14, Y0, Y2
	VPAND      Y14, Y1, Y3
	VPCMPEQB   Y2, Y0, Y0
	VPCMPEQB   Y3, Y1, Y1
	MARK_UNEQUAL
	VPMADDUBSW Y15, Y2, Y2
	VPMADDUBSW Y15, Y3, Y3
	VPACKUSWB  Y3, Y2, Y2
	VPERMQ     $0xd8, Y2, Y2
	VMOVDQU    Y2, (DX)
	ADDQ       $const_markedBytes, SI
	ADDQ       $const_vectorSize, DX
	DECQ       CX
	JNZ        next
	VZEROUPPER
	RET

// func unpackAVX2(dst, packed []byte, base byte)
TEXT ·unpackAVX2(SB), NOSPLIT, $0-49
	MOVQ    dst_base+0(FP), DI
	MOVQ    packed_base+24(FP), SI
	MOVQ    packed_len+32(FP), CX
	MOVBLZX base+48(FP), AX
	IMULL   $0x0101, AX
	BROADCAST(X13, Y13)
	MOVL    $0x0f0f, AX
	BROADCAST(X14, Y14)
	XORQ    AX, AX
	PCALIGN $32

next:
	VPERMQ     $0xd8, (SI)(AX*1), Y2
	VPSRLW     $4, Y2, Y3
	VPAND      Y14, Y2, Y2
	VPAND      Y14, Y3, Y3
	VPUNPCKLBW Y3, Y2, Y0
	VPUNPCKHBW Y3, Y2, Y1
	VPADDB     Y13, Y0, Y0
	VPADDB     Y13, Y1, Y1
	VMOVDQU    Y0, (DI)(AX*2)
	VMOVDQU    Y1, 32(DI)(AX*2)
	ADDQ       $const_vectorSize, AX
	CMPQ       AX, CX
	JB         next
	VZEROUPPER
	RET

// LOOKUP loads the entry of byte i of the group into AX, tallies it, and makes room for its code.
#define LOOKUP(i) \
	MOVBLZX (i-const_groupSize)(SI)(CX*1), AX; \
	MOVQ    (DX)(AX*8), AX;                    \
	ADDQ    AX, R9;                            \
	SHRXQ   AX, R8, R8

// func writeGroupsBMI2(stream *bitStream, dst, src []byte, codes *codebook)
TEXT ·writeGroupsBMI2(SB), NOSPLIT, $0-64
	MOVQ    stream+0(FP), R11
	MOVQ    dst_base+8(FP), DI
	MOVQ    src_base+32(FP), SI
	MOVQ    src_len+40(FP), CX
	MOVQ    codes+56(FP), DX
	MOVQ    bitStream_pending(R11), R8
	MOVQ    bitStream_tally(R11), R9
	MOVQ    bitStream_size(R11), R10
	PCALIGN $32

next:
	LOOKUP(4)
	ORQ  AX, R8
	LOOKUP(3)
	ORQ  AX, R8
	LOOKUP(2)
	ORQ  AX, R8
	LOOKUP(1)
	ORQ  AX, R8
	LOOKUP(0)
	ANDQ $~const_codeLengthMask, AX
	ORQ  AX, R8

	MOVBLZX R9, AX
	XORL    BX, BX
	SUBL    AX, BX
	SHRXQ   BX, R8, BX
	MOVQ    BX, (DI)(R10*1)
	SHRL    $3, AX
	ADDQ    AX, R10
	ANDQ    $~(const_codeLengthMask-7), R9
	SUBQ    $const_groupSize, CX
	JG      next

	MOVQ R8, bitStream_pending(R11)
	MOVQ R9, bitStream_tally(R11)
	MOVQ R10, bitStream_size(R11)
	RET
