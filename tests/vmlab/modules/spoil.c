// SPDX-License-Identifier: GPL-2.0
/*
 * Guest only. While it is loaded, function 0 on one bus is of no use to a VM.
 *
 *   modprobe spoil bus=3 claim=BOOTFB    the first page of BAR 4 is claimed under that name
 *   modprobe spoil bus=3 unassigned=1    BAR 4 counts as never assigned
 *   modprobe spoil bus=3 power_error=5   a change of its power state has failed with that errno
 */
#include <linux/module.h>
#include <linux/pci.h>

static int bus, unassigned, power_error;
static char *claim;
module_param(bus, int, 0444);
module_param(unassigned, int, 0444);
module_param(power_error, int, 0444);
module_param(claim, charp, 0444);

static struct pci_dev *dev;

static int __init spoil_init(void)
{
	dev = pci_get_domain_bus_and_slot(0, bus, 0);
	if (!dev)
		return -ENODEV;
	if (claim)
		return request_mem_region(pci_resource_start(dev, 4), PAGE_SIZE, claim) ? 0 : -EBUSY;
	if (unassigned)
		dev->resource[4].flags |= IORESOURCE_UNSET;
	dev->dev.power.runtime_error = -power_error;
	return 0;
}

static void __exit spoil_exit(void)
{
	if (claim)
		release_mem_region(pci_resource_start(dev, 4), PAGE_SIZE);
	dev->resource[4].flags &= ~IORESOURCE_UNSET;
	dev->dev.power.runtime_error = 0;
	pci_dev_put(dev);
}
module_init(spoil_init);
module_exit(spoil_exit);
MODULE_DESCRIPTION("Make a PCI function unusable");
MODULE_LICENSE("GPL");
