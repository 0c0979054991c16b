/* A stand-in for NVIDIA's module, with what a monitor sees of it: the PCI driver, the character devices, the files in
 * /proc, and an unbind that waits for the card's holders. Like that module, it makes no device nodes. */
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#define VERSION "580.95.05"
#define NVIDIA_MAJOR 195
#define CONTROL_MINOR 255
#define MAX_CARDS 32
#define RECHECK_MS 500

static struct card {
	struct pci_dev *device;
	struct proc_dir_entry *folder;
	atomic_t holders;
	bool is_leaving;
} cards[MAX_CARDS]; /* By minor number. */
static DEFINE_MUTEX(cards_lock);
static struct proc_dir_entry *driver_folder, *gpus_folder;

static int open_node(struct inode *inode, struct file *file)
{
	unsigned int minor = iminor(inode);
	int status = -ENODEV;

	if (minor == CONTROL_MINOR)
		return 0;
	mutex_lock(&cards_lock);
	if (minor < MAX_CARDS && cards[minor].device && !cards[minor].is_leaving) {
		atomic_inc(&cards[minor].holders);
		status = 0;
	}
	mutex_unlock(&cards_lock);
	return status;
}

static int close_node(struct inode *inode, struct file *file)
{
	if (iminor(inode) != CONTROL_MINOR)
		atomic_dec(&cards[iminor(inode)].holders);
	return 0;
}

static const struct file_operations node = { .owner = THIS_MODULE, .open = open_node, .release = close_node };

static int show_information(struct seq_file *file, void *unused)
{
	struct card *card = file->private;

	seq_printf(file, "Model: \t\t Stand-in\nBus Location: \t %s\nDevice Minor: \t %td\n", pci_name(card->device),
		   card - cards);
	return 0;
}

static int show_version(struct seq_file *file, void *unused)
{
	seq_puts(file, "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  " VERSION "\n");
	return 0;
}

static int probe(struct pci_dev *device, const struct pci_device_id *id)
{
	struct card *card = cards;

	mutex_lock(&cards_lock);
	while (card->device)
		card++;
	*card = (struct card){ .device = device };
	mutex_unlock(&cards_lock);
	pci_set_drvdata(device, card);
	card->folder = proc_mkdir(pci_name(device), gpus_folder);
	proc_create_single_data("information", 0444, card->folder, show_information, card);
	return 0;
}

static void remove(struct pci_dev *device)
{
	struct card *card = pci_get_drvdata(device);

	mutex_lock(&cards_lock);
	card->is_leaving = true;
	mutex_unlock(&cards_lock);
	if (atomic_read(&card->holders))
		pr_err("NVRM: Attempting to remove device %s with non-zero usage count!\n", pci_name(device));
	while (atomic_read(&card->holders))
		msleep(RECHECK_MS);
	proc_remove(card->folder);
	WRITE_ONCE(card->device, NULL);
}

static const struct pci_device_id ids[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID), .class = PCI_CLASS_DISPLAY_3D << 8, .class_mask = ~0 },
	{},
};
static struct pci_driver driver = { .name = "nvidia", .id_table = ids, .probe = probe, .remove = remove };

/* What a program writes to /dev/kmsg is marked as not the kernel's. So tests write to this parameter instead. */
static int log_line(const char *text, const struct kernel_param *parameter)
{
	pr_warn("%s\n", text);
	return 0;
}

static const struct kernel_param_ops log_parameter = { .set = log_line };
module_param_cb(log, &log_parameter, NULL, 0200);

static int __init start(void)
{
	driver_folder = proc_mkdir("driver/nvidia", NULL);
	gpus_folder = proc_mkdir("gpus", driver_folder);
	proc_create_single("version", 0444, driver_folder, show_version);
	pr_info("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  " VERSION "\n");
	return pci_register_driver(&driver) ?: register_chrdev(NVIDIA_MAJOR, "nvidia", &node);
}

static void __exit stop(void)
{
	unregister_chrdev(NVIDIA_MAJOR, "nvidia");
	pci_unregister_driver(&driver);
	proc_remove(driver_folder);
}

module_init(start);
module_exit(stop);
MODULE_DEVICE_TABLE(pci, ids);
MODULE_VERSION(VERSION);
MODULE_LICENSE("Apache-2.0");
