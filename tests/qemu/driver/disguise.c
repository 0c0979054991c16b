/* Makes Linux take each of QEMU's virtio-rng devices for an H100. No emulated device lets its ids be set, and this one
 * has PCIe, AER and a function-level reset. Its configuration space still has virtio's ids.
 * An audio or USB function beside it becomes NVIDIA's too. */
#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/pci.h>

#define VIRTIO_RNG 0x1044
#define H100 0x2330

static void disguise(struct pci_dev *device)
{
	bool is_audio_or_usb = device->class == PCI_CLASS_MULTIMEDIA_HD_AUDIO << 8 || device->class == PCI_CLASS_SERIAL_USB_XHCI;

	if (is_audio_or_usb && PCI_FUNC(device->devfn))
		device->vendor = PCI_VENDOR_ID_NVIDIA;
	if (device->vendor != PCI_VENDOR_ID_REDHAT_QUMRANET || device->device != VIRTIO_RNG)
		return;
	device->vendor = PCI_VENDOR_ID_NVIDIA;
	device->device = H100;
	device->class = PCI_CLASS_DISPLAY_3D << 8;
}

static int before_add(struct kprobe *probe, struct pt_regs *registers)
{
	disguise((struct pci_dev *)regs_get_kernel_argument(registers, 0));
	return 0;
}

/* A bus notifier would be too late: by then sysfs has shown the true ids. */
static struct kprobe on_add = { .symbol_name = "pci_device_add", .pre_handler = before_add };

static int __init start(void)
{
	struct pci_dev *device = NULL;

	for_each_pci_dev(device)
		disguise(device);
	return register_kprobe(&on_add);
}

module_init(start);
MODULE_LICENSE("Dual BSD/GPL"); /* The kernel gives kprobes only to modules that say so. */
